from flforensics.cli.main import main

main()
