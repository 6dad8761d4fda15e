from git_speculate.cli.main import main

main()
