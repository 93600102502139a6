from importlib.util import find_spec

# A machine that only runs the GPU tests need not have the `lab` extra.
collect_ignore_glob = [] if find_spec("anywidget") else ["test_*.py"]
