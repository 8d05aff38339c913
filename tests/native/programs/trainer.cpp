// Training loops that leak, and their healthy twins. Usage: trainer MODE [STEPS], at 500 steps a second.
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <deque>
#include <iostream>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

namespace autodiff {

struct Node {
    char saved[200];
    std::shared_ptr<Node> parent, child;
    std::weak_ptr<Node> weak_child;
};

template <typename Key>
struct Graph {
    std::map<Key, Node> nodes;

    __attribute__((noinline)) void record(Key key) {
        nodes.emplace(key, Node{});  // the map's line
    }
};

void link(bool is_weak) {
    auto parent = std::make_shared<Node>(), child = std::make_shared<Node>();  // the cycle's line
    child->parent = parent;
    if (is_weak) parent->weak_child = child; else parent->child = child;
}

// A random expression. Nearly every node is made under a call stack that has not been seen before.
__attribute__((noinline)) std::shared_ptr<Node> express(std::mt19937& random, int size) {
    auto node = std::make_shared<Node>();  // the expression's line
    int left = random() % size;
    if (left) node->parent = express(random, left);
    if (size - left - 1) node->child = express(random, size - left - 1);
    return node;
}

}  // namespace autodiff

void* volatile escaped;
timespec start;
pthread_barrier_t step_is_done;  // by every thread that trains

void end_step(long step) {
    pthread_barrier_wait(&step_is_done);
    long nanoseconds = start.tv_nsec + 2000000 * step;
    timespec due{start.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, nullptr);
}

// Buffers of random sizes that live for a few steps, and dwarf any of the leaks.
void churn(std::mt19937& random, std::deque<std::vector<char>>& recent) {
    recent.emplace_back(1 + random() % 500000);
    while (recent.size() > 1 + random() % 20) recent.pop_front();
}

void train(const std::string& mode, long steps) {
    autodiff::Graph<long> graph;
    std::vector<autodiff::Node> tape;
    std::deque<std::vector<char>> recent, queue;
    std::unordered_map<long, std::string> cache;
    std::unordered_map<long, std::shared_ptr<autodiff::Node>> expressions;
    std::mt19937 random(1);
    char* text = nullptr;
    for (long step = 0; step < steps; step++) {
        churn(random, recent);
        if (mode == "map" || mode == "map-erased" || mode == "sawtooth" || mode == "sawtooth-leaking") graph.record(step);
        if (mode == "map-erased") graph.nodes.erase(step);
        if (mode == "sawtooth" && step % 200 == 199) graph.nodes.clear();
        if (mode == "sawtooth-leaking" && step % 40 == 39) graph.nodes.erase(graph.nodes.find(step - 38), graph.nodes.end());
        if (mode == "late" && step > steps * 0.6) graph.record(step);
        if (mode == "warm-up" && step < steps * 0.4) graph.record(step);
        if (mode == "very-late" && step > steps * 0.86) for (long i = 0; i < 10; i++) graph.record(10 * step + i);
        if (mode == "jump" && step == steps * 3 / 4) for (long i = 0; i < 5000; i++) graph.record(i);
        if (mode == "cycle" || mode == "cycle-weak") autodiff::link(mode == "cycle-weak");
        if (mode == "vector" || mode == "vector-cleared") {
            for (int i = 0; i < 8; i++) tape.emplace_back();  // the vector's line
        }
        if (mode == "vector-cleared" && step % 50 == 0) tape.clear();
        if (mode == "realloc" || mode == "realloc-bounded") {
            text = static_cast<char*>(realloc(text, 1000 * (1 + (mode == "realloc" ? step : step % 30))));  // the realloc's line
        }
        if (mode == "expressions") expressions[step] = autodiff::express(random, 100);
        if (mode == "expressions-dropped") autodiff::express(random, 300);
        if (mode == "expressions-pooled") expressions[random() % (steps / 2)] = autodiff::express(random, 1 + random() % 100);
        if (mode == "cache") cache.emplace(random() % (steps / 5), std::string(1000, 'x'));
        if (mode == "slow-cache") {
            cache.emplace(step, std::string(1000, 'x'));
            cache.erase(step - steps * 7 / 10);
        }
        if (mode == "turnover") {
            if (step == 0) for (long i = 0; i < steps; i++) cache.emplace(i, std::string(1000, 'x'));
            cache.erase(step);
            queue.emplace_back(1000);
        }
        if (mode == "mmap" || mode == "munmap") {
            void* pages = mmap(nullptr, 1 << 16, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            memset(pages, 1, 1 << 16);
            if (mode == "munmap") munmap(pages, 1 << 16);
        }
        escaped = text;
        end_step(step);
        if (mode == "map" && step == 450 && steps > 100000) std::cout << "working" << std::endl;
    }
    free(text);
}

int main(int count, char** arguments) {
    std::string mode = arguments[1];
    long steps = count > 2 ? atol(arguments[2]) : 750;
    if (mode == "echo") {
        for (int index = 3; index < count; index++) std::cout << arguments[index] << "\n";
        std::cout << std::cin.rdbuf();
        std::cerr << "to stderr\n";
        return steps;
    }
    if (mode == "stubborn") signal(SIGTERM, SIG_IGN);
    if (mode == "daemon" && fork() == 0) {
        for (int descriptor : {1, 2}) close(descriptor);
        return std::cin.get();
    }
    std::cout << "started" << std::endl;
    bool has_threads = mode.rfind("threads-", 0) == 0;
    pthread_barrier_init(&step_is_done, nullptr, has_threads ? 3 : 1);
    clock_nanosleep(CLOCK_MONOTONIC, 0, &start, nullptr);  // the first sleep starts the tests' clock
    clock_gettime(CLOCK_MONOTONIC, &start);
    if (has_threads) {
        std::vector<std::thread> threads;
        for (int index = 0; index < 3; index++) threads.emplace_back(train, mode.substr(8), steps);
        for (auto& thread : threads) thread.join();
    } else {
        train(mode == "daemon" || mode == "stubborn" ? "map" : mode, steps);
    }
}
