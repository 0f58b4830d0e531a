"""Using a converted model: answers, points and a server, all through llama.cpp."""
