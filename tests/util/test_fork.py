"""Forking while other threads are at work."""

from tests.support import run_python


def test_a_child_can_import_what_another_thread_was_importing(tmp_path):
    (tmp_path / "slow.py").write_text("import __main__, time\n__main__.began.set()\ntime.sleep(0.3)\nA = 1\n")
    code = """
        import os, signal, sys, threading
        from tfd._util.imports import import_late
        sys.path.append(sys.argv[1])
        began = threading.Event()
        threading.Thread(target=import_late, args=["slow"]).start()
        began.wait()
        if not os.fork():
            signal.alarm(5)
            os._exit(import_late("slow").A - 1)
        print(os.wait()[1])
    """
    assert run_python(code, tmp_path).stdout == "0\n"
