"""Times libmoe beside other MoE libraries. tools/peers.py is the command."""
