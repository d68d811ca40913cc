from graphshard.launcher.cli.main import main

main()
