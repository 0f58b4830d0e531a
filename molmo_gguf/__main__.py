from molmo_gguf.cli import main

main()
