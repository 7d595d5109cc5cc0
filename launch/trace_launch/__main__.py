from trace_launch.cli import main

main()
