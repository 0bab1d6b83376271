from adflow.cli.main import main

main()
