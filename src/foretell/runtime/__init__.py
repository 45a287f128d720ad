"""The wiring: names and settings into models, drafters, requests and a running scheduler."""
