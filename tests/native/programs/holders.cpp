// Each mode keeps its nodes in another way. Usage: holders MODE... [fixed], for 450 steps at 500 a second.
// Modes that allocate in different functions can run together, and give one finding each.
#include <sys/mman.h>

#include <cstdlib>
#include <ctime>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

void* volatile escaped;

namespace engine {

struct Node {
    double saved[12];
    std::function<void()> backward;
};

struct Graph {
    long version;
    std::unordered_map<long, std::shared_ptr<Node>> nodes;
};

struct Session {
    std::string name;
    std::unique_ptr<Graph> graph = std::make_unique<Graph>();
} session;

thread_local std::vector<std::unique_ptr<Node>> tape;

__attribute__((noinline)) std::shared_ptr<Node> shared() { return std::make_shared<Node>(); }  // the shared's line
__attribute__((noinline)) std::unique_ptr<Node> unique() { return std::make_unique<Node>(); }

__attribute__((noinline)) void capture(const std::shared_ptr<Node>& node, bool is_fixed) {
    if (is_fixed) node->backward = [weak = std::weak_ptr<Node>(node)] {};
    else node->backward = [node] {};  // the closure's line
}

__attribute__((noinline)) void enter(long key) { session.graph->nodes[key] = shared(); }
__attribute__((noinline)) void record(long key) { tape.resize(key), tape.push_back(std::make_unique<Node>()); }

__attribute__((noinline)) void enqueue(std::list<std::shared_ptr<Node>>& queue, long key) {
    queue.resize(key), queue.push_back(std::make_shared<Node>());
}

__attribute__((noinline)) void lose(bool is_fixed) {
    auto* batch = new std::vector<double>(100);
    escaped = batch;
    if (is_fixed) delete batch;
}

__attribute__((noinline)) void point_inside(long key) {
    static std::vector<double*> middles;
    middles.push_back(&(new Node())->saved[5 + key % 7]);
}

__attribute__((noinline)) void fill(std::unique_ptr<Node>& slot) { slot = std::make_unique<Node>(); }

}  // namespace engine

int main(int count, char** arguments) {
    using namespace engine;
    const long steps = 450;
    std::set<std::string> modes(arguments + 1, arguments + count);
    bool is_fixed = modes.count("fixed");
    std::map<long, std::unique_ptr<Node>> cache;
    std::list<std::shared_ptr<Node>> queue;
    std::map<long, std::string> batches;
    auto* slots = static_cast<std::unique_ptr<Node>*>(
        mmap(nullptr, 1 << 16, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
    auto train = [&]() __attribute__((always_inline)) {
        timespec pause{0, 2000000};
        for (long step = 0; step < steps; step++) {
            long key = is_fixed ? step % 10 : step;
            if (modes.count("static")) enter(key);
            if (modes.count("thread-local") || modes.count("worker")) record(key);
            if (modes.count("list")) enqueue(queue, key);
            if (modes.count("local") || modes.count("stale")) cache[key] = unique();
            if (modes.count("stale") && key == 5) escaped = &*cache.find(key);  // from here, all of the tree can be reached
            if (modes.count("cycle")) capture(shared(), is_fixed);
            if (modes.count("lost")) lose(is_fixed);
            if (modes.count("large")) batches[key].assign(160000, 'x');
            if (modes.count("inside") && step == key) point_inside(key);
            if (modes.count("mapped")) fill(slots[key]);
            clock_nanosleep(CLOCK_MONOTONIC, 0, &pause, nullptr);
        }
    };
    if (modes.count("worker")) std::thread(train).join();
    else train();
    for (long key = 0; key < steps; key++) slots[key].reset();
}
