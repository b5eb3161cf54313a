#include "threads.h"

#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace draftmesh {
namespace {

// Long enough to bridge the Python between two kernels, short enough to hand the core to the
// next service in the round.
constexpr std::chrono::microseconds SPIN{200};

void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

// Waits for a condition on atomics: spins briefly, then sleeps.
class Signal {
  public:
    template <class Ready> void wait(Ready ready) {
        const auto until = std::chrono::steady_clock::now() + SPIN;
        do {
            for (int i = 0; i < 32; i++, relax())
                if (ready()) return;
        } while (std::chrono::steady_clock::now() < until);
        std::unique_lock lock(mutex);
        sleepers++;
        changed.wait(lock, ready);
        sleepers--;
    }

    void notify() {
        if (sleepers == 0) return;
        std::lock_guard lock(mutex);
        changed.notify_all();
    }

  private:
    std::mutex mutex;
    std::condition_variable changed;
    std::atomic<int> sleepers{0};
};

// Each thread starts on a contiguous share, which keeps its prefetch stream whole, and then helps
// with the others', so a thread that lost its core holds up one task at most.
class Team {
  public:
    explicit Team(int count) : shares(count) {
        for (int id = 1; id < count; id++) workers.emplace_back([this, id] { serve(id); });
    }

    ~Team() {
        stopping = true;
        job++;
        posted.notify();
        for (auto &worker : workers) worker.join();
    }

    void run(int64_t count, void (*new_task)(const void *, int64_t), const void *new_context) {
        task = new_task;
        context = new_context;
        const int64_t size = shares.size();
        for (int64_t id = 0; id < size; id++) {
            shares[id].next = count * id / size;
            shares[id].end = count * (id + 1) / size;
        }
        open = true;
        job++;
        posted.notify();
        work(0);
        open = false;
        left.wait([&] { return inside == 0; });
    }

  private:
    struct alignas(128) Share {
        std::atomic<int64_t> next;
        int64_t end;
    };

    void work(size_t id) {
        for (size_t i = 0; i < shares.size(); i++) {
            Share &share = shares[(id + i) % shares.size()];
            for (int64_t index; (index = share.next++) < share.end;) task(context, index);
        }
    }

    void serve(int id) {
        for (uint64_t seen = 0; !stopping;) {
            posted.wait([&] { return job != seen; });
            seen = job;
            inside++;  // before reading `open`, so that run() cannot return under us
            if (open) work(id);
            inside--;
            left.notify();
        }
    }

    std::vector<Share> shares;
    void (*task)(const void *, int64_t) = nullptr;
    const void *context = nullptr;
    std::atomic<uint64_t> job{0};
    std::atomic<int> inside{0};
    std::atomic<bool> open{false}, stopping{false};
    Signal posted, left;
    std::vector<std::thread> workers;
};

std::mutex team_mutex;
Team *team = nullptr;  // never destroyed at exit, when a kernel may still be running

}  // namespace

void set_threads(int count) {
    std::lock_guard lock(team_mutex);
    // A library built with -ffast-math may have turned denormals off. New threads inherit this.
    std::fesetenv(FE_DFL_ENV);
    delete team;
    team = nullptr;
    if (count > 1) team = new Team(count);
}

int numa_nodes() { return 1; }

void run_tasks(int64_t count, void (*task)(const void *, int64_t), const void *context) {
    std::lock_guard lock(team_mutex);
    if (team && count > 1) return team->run(count, task, context);
    for (int64_t i = 0; i < count; i++) task(context, i);
}

void *scratch(int64_t bytes) {
    struct alignas(64) Line {
        char bytes[64];
    };
    thread_local std::vector<Line> buffer;
    if (int64_t(buffer.size()) * 64 < bytes) buffer.resize(bytes / 64 + 1);
    return buffer.data();
}

}  // namespace draftmesh
