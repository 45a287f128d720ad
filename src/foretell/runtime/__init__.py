"""The engine, and the steps from a spec to a model in it: find, choose a draft, build."""
