"""Runs a command and prints its cost as JSON: launcher.py UNTIL COMMAND...

A child's peak memory starts from its parent's, so this is a process of its own and imports next to nothing.
Unless UNTIL is empty, the command is stopped at the first line of its output that contains it.
"""

import json
import os
import subprocess
import sys
import time


def main(until: str, *command: str) -> None:
    start, lines, stopped = time.perf_counter(), [], False
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )
    for line in process.stdout or ():
        lines.append(line)
        if stopped := bool(until) and until in line:
            process.kill()
            break
    _, status, usage = os.wait4(process.pid, 0)
    cost = {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_bytes": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
    }
    print(json.dumps({"ok": stopped if until else status == 0, "output": "".join(lines), "cost": cost}))


if __name__ == "__main__":
    main(*sys.argv[1:])
