// Each mode keeps its nodes in another way. Usage: holders MODE [fixed], for 600 steps at 500 a second.
#include <sys/mman.h>

#include <cstdlib>
#include <ctime>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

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

}  // namespace engine

void* volatile escaped;

template <typename Step>
__attribute__((always_inline)) inline void train(bool is_fixed, Step run) {
    timespec pause{0, 2000000};
    for (long step = 0; step < 600; step++) {
        run(is_fixed ? step % 10 : step);
        clock_nanosleep(CLOCK_MONOTONIC, 0, &pause, nullptr);
    }
}

int main(int count, char** arguments) {
    using namespace engine;
    std::string mode = arguments[1];
    bool is_fixed = count > 2;
    std::map<long, std::unique_ptr<Node>> cache;
    std::list<std::shared_ptr<Node>> queue;
    auto record = [](long key) { tape.resize(key), tape.push_back(unique()); };
    if (mode == "static") train(is_fixed, [](long key) { session.graph->nodes[key] = shared(); });
    if (mode == "thread-local") train(is_fixed, record);
    if (mode == "worker") std::thread([&] { train(is_fixed, record); }).join();
    if (mode == "list") train(is_fixed, [&](long key) { queue.resize(key), queue.push_back(shared()); });
    if (mode == "local" || mode == "stale") {
        train(is_fixed, [&](long key) {
            cache[key] = unique();
            if (mode == "stale" && key == 5) escaped = &*cache.find(key);  // from here, all of the tree can be reached
        });
    }
    if (mode == "cycle") train(is_fixed, [&](long) { capture(shared(), is_fixed); });
    if (mode == "lost") {
        train(is_fixed, [&](long) {
            auto* batch = new std::vector<double>(100);
            escaped = batch;
            if (is_fixed) delete batch;
        });
    }
    if (mode == "large") {
        std::map<long, std::string> batches;
        train(is_fixed, [&](long key) { batches[key].assign(120000, 'x'); });
    }
    if (mode == "inside") {
        static std::vector<double*> middles;
        train(is_fixed, [&](long key) { middles.push_back(&unique().release()->saved[5 + key % 7]); });
    }
    if (mode == "mapped") {
        auto* slots = static_cast<std::unique_ptr<Node>*>(
            mmap(nullptr, 1 << 16, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
        train(is_fixed, [&](long key) { slots[key] = unique(); });
        for (long key = 0; key < 600; key++) slots[key].reset();
    }
}
