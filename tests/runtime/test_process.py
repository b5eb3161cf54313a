"""Signals and dying threads end a process once, with its cleanup and without a traceback."""

import itertools
import signal
import subprocess
import sys
from textwrap import dedent, indent

import pytest

PROGRAM = """
import os, signal, sys, threading, time
from draftmesh.runtime import process

def together(*names):
    numbers = [signal.Signals[name] for name in names]
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    for number in numbers:
        signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)

def command():
{body}
    time.sleep(30)
    print("went on")

signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
process.run(command)
"""
SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")


def ending(body):
    program = PROGRAM.format(body=indent(dedent(body), "    "))
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(("first", "second"), [*itertools.permutations(SIGNALS[:2])])
def test_later_signals_let_the_cleanup_of_the_first_finish(first, second):
    assert ending(f"""
        process.exit_hooks.append(lambda: (together(*{SIGNALS}), print("hook")))
        try:
            together("{first}")
        finally:
            together("{second}")
            print("cleanup")
    """) == (130 if first == "SIGINT" else 0, "cleanup\nhook\n", "")


@pytest.mark.parametrize("drains", [False, True])
def test_signals_that_are_pending_together(drains):
    assert ending(f"""
        {drains} and process.catch_sigterm()
        together("SIGINT", "SIGTERM")
    """) == (130, "", "")


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGHUP", 129)])
def test_a_command_that_is_cut_short_has_not_succeeded(name, status):
    assert ending(f'process.fail_on_signals(); together("{name}")') == (status, "", "")


def test_a_signal_in_a_finalizer_is_not_lost():
    assert ending("""
        class Garbage:
            def __del__(self):
                together("SIGINT")
        Garbage()
    """) == (130, "", "")


def test_an_error_that_a_signal_causes_is_not_shown():
    assert ending("""
        try:
            together("SIGINT")
        finally:
            threading.Lock().release()
    """) == (130, "", "")


def test_a_signal_does_not_unwind_an_import():
    assert ending("""
        with process.importing():
            try:
                together("SIGTERM")
            except BaseException:
                os.abort()
    """) == (0, "", "")


def test_ctrl_c_in_the_commands_first_imports_prints_nothing():
    program = dedent("""
        import runpy, signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def interrupt(event, arguments):
            if event == "import" and arguments[0] == "grpc":
                signal.raise_signal(signal.SIGINT)
        sys.addaudithook(interrupt)
        runpy.run_module("draftmesh", run_name="__main__")
    """)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (-signal.SIGINT, "")


def test_a_thread_that_dies_ends_the_process_and_says_why():
    assert ending('threading.Thread(target=os.close, args=[999], name="accept").start()') == (
        2,
        "",
        "draftmesh: error: stopping, as the thread accept has died of OSError: "
        "[Errno 9] Bad file descriptor\n",
    )


def test_a_bug_in_a_thread_also_shows_where_it_is():
    status, output, errors = ending("threading.Thread(target=lambda: 1 / 0).start()")
    assert (status, output) == (2, "")
    assert "in <lambda>" in errors and errors.endswith("ZeroDivisionError: division by zero\n")
