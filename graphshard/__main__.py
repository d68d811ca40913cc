from graphshard.launcher.cli import main

main()
