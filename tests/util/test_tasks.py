"""What a task keeps alive."""

import queue
import sysconfig
import threading
import weakref

import pytest

from tfd._util.threads import TaskGroup


@pytest.mark.skipif(sysconfig.get_config_var("Py_GIL_DISABLED") == 1, reason="it frees objects later")
def test_a_task_has_let_go_of_its_arguments_when_it_is_done():
    """Or the planner would find a window's memory still in use, and allocate a third."""
    group, go, buffer, held = TaskGroup(1), threading.Event(), memoryview(b"a"), queue.SimpleQueue()
    future, ref = group.submit(lambda _: go.wait(), buffer), weakref.ref(buffer)
    future.add_done_callback(lambda _: held.put(ref()))
    del buffer
    go.set()
    assert held.get(timeout=10) is None
    group.close()
