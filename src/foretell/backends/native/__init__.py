"""The C++ engine, for Llama, Mistral, Qwen2 and Qwen3 on a CPU."""
