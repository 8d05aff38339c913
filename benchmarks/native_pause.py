"""How long `unleak native` stops a program that has a million live blocks, by the program's own clock."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# It puts 1,250,000 blocks into a map, so that the last copy has a million. Then it prints its longest step.
PROGRAM = """
#include <array>
#include <chrono>
#include <cstdio>
#include <map>
#include <thread>
using namespace std::chrono;
std::map<long, std::array<char, BYTES - 40>> nodes;
int main() {
    auto start = steady_clock::now(), before = start;
    duration<double> longest{};
    for (long step = 0; step < 12500; step++) {
        for (long i = 0; i < 100; i++) nodes[100 * step + i].fill(1);
        std::this_thread::sleep_for(1ms);
        auto now = steady_clock::now();
        longest = std::max<duration<double>>(longest, now - before);
        before = now;
    }
    printf("%f %f", longest.count(), duration<double>(before - start).count());
}
"""


def run(*command):
    started = time.perf_counter()
    longest, seconds = map(float, subprocess.run(command, capture_output=True).stdout.split())
    return longest, time.perf_counter() - started - seconds


with tempfile.TemporaryDirectory() as folder:
    program, report = Path(folder, "program"), Path(folder, "report.json")
    for size in (64, 400, 2000):
        subprocess.run(
            ["g++", "-O2", "-g", f"-DBYTES={size}", "-xc++", "-", "-o", program], input=PROGRAM.encode(), check=True
        )
        plain, _ = run(program)
        longest, after = run(sys.executable, "-m", "unleak", "native", "--json", report, "--", program)
        found = json.loads(report.read_text())
        chain = [link["via"] + " " + link["object"] for link in found["findings"][0]["chain"]] or found["limits"]
        print(f"{size} B a block: longest step {longest:.2f} s, {plain:.2f} s alone. Report {after:.0f} s later:")
        print("   ", *chain, sep="  ")
