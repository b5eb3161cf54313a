#include "threads.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

#include "team.h"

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
        if (ready()) return;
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

void pin(std::thread &thread, const std::vector<int> &processors) {
#if defined(__linux__)
    cpu_set_t set = {};
    for (int processor : processors) CPU_SET(processor, &set);
    pthread_setaffinity_np(thread.native_handle(), sizeof set, &set);  // a refusal costs only speed
#endif
}

using Task = void (*)(const void *, int64_t);

// Each thread starts on a contiguous share, which keeps its prefetch stream whole. It then helps a
// few others, nearest first, and the caller helps all. So a thread that lost its core holds up one
// task at most, and no cache line is written by every thread.
class Team {
  public:
    Team(int count, const std::vector<std::vector<int>> &nodes) : shares(count), due(count) {
        for (int id = 1; id < count; id++) {
            workers.emplace_back([this, id] { serve(id); });
            if (!nodes.empty()) pin(workers.back(), nodes[id * nodes.size() / count]);
        }
    }

    ~Team() {
        stopping = true;
        posted.notify();
        for (auto &worker : workers) worker.join();
    }

    void run(int64_t count, Task task, const void *context) {
        const Job job{board.post(count, task, context), count, task, context};
        posted.notify();
        work(job, 0);
        for (size_t id = 0; id < shares.size(); id++) {
            take_from(job, id);
            due[id] += start_of(job, id + 1) - start_of(job, id);
        }
        for (size_t id = 0; id < shares.size(); id++) finished.wait([&] { return shares[id].done == due[id]; });
    }

  private:
    struct Job {
        uint64_t number;
        int64_t count;
        Task task;
        const void *context;
    };

    // The latest job, under a sequence lock: `version` is twice its number, and odd while it is written.
    struct alignas(128) Board {
        uint64_t post(int64_t new_count, Task new_task, const void *new_context) {
            const uint64_t before = version.load(std::memory_order_relaxed);
            version.store(before + 1, std::memory_order_relaxed);
            count.store(new_count, std::memory_order_release);
            task.store(new_task, std::memory_order_release);
            context.store(new_context, std::memory_order_release);
            version = before + 2;
            return before / 2 + 1;
        }

        std::optional<Job> after(uint64_t number) const {
            const uint64_t seen = version;
            if (seen % 2 || seen / 2 == number) return {};
            const Job job{seen / 2, count, task, context};
            return version == seen ? std::optional(job) : std::nullopt;
        }

        std::atomic<uint64_t> version{0};
        std::atomic<int64_t> count{0};
        std::atomic<Task> task{nullptr};
        std::atomic<const void *> context{nullptr};
    };

    // `taken` is a job's number above the count of its tasks that have been taken. So it needs no
    // reset, and a thread that wakes late finds nothing to take of a job that has ended.
    static constexpr int TASK_BITS = 28;
    struct alignas(128) Share {
        std::atomic<uint64_t> taken{0}, done{0};
    };

    int64_t start_of(const Job &job, size_t id) const { return (job.count * id + shares.size() - 1) / shares.size(); }

    void take_from(const Job &job, size_t id) {
        Share &share = shares[id];
        const int64_t first = start_of(job, id), size = start_of(job, id + 1) - first;
        int64_t done = 0;
        for (uint64_t taken = share.taken;;) {
            const int64_t ahead = taken - (job.number << TASK_BITS), next = std::max<int64_t>(ahead, 0);
            if (next >= size) break;
            if (!share.taken.compare_exchange_weak(taken, (job.number << TASK_BITS) + next + 1)) continue;
            job.task(job.context, first + next);
            done++, taken = share.taken;
        }
        if (done) share.done += done, finished.notify();
    }

    void work(const Job &job, size_t id) {
        take_from(job, id);
        for (size_t distance = 1; distance < shares.size(); distance *= 2)
            if ((id ^ distance) < shares.size()) take_from(job, id ^ distance);
    }

    void serve(int id) {
        for (uint64_t seen = 0;;) {
            std::optional<Job> job;
            posted.wait([&] { return (job = board.after(seen)) || stopping; });
            if (!job) return;
            work(*job, id);
            seen = job->number;
        }
    }

    Board board;
    std::vector<Share> shares;
    std::vector<uint64_t> due;  // each share's `done` once the latest job has ended
    std::atomic<bool> stopping{false};
    Signal posted, finished;
    std::vector<std::thread> workers;
};

class Timer {
  public:
    void run(int64_t count, Task task, const void *context) {
        auto &[alone, tasks] = jobs.emplace_back(lap(), count);
        lap();
        for (int64_t i = 0; i < count; i++) task(context, i), tasks[i] = lap();
    }

    std::vector<TimedJob> jobs;

  private:
    int64_t lap() {
        const auto before = std::exchange(last, std::chrono::steady_clock::now());
        return std::chrono::nanoseconds(last - before).count();
    }

    std::chrono::steady_clock::time_point last = std::chrono::steady_clock::now();
};

std::mutex team_mutex;
Team *team = nullptr;  // never destroyed at exit, when a kernel may still be running
std::optional<Timer> timer;
std::atomic<int> threads{1}, nodes_in_use{1};

template <int WHICH> void *buffer(int64_t bytes) {
    struct alignas(64) Line {
        char bytes[64];
    };
    thread_local std::vector<Line> lines;
    if (int64_t(lines.size()) * 64 < bytes) lines.resize(bytes / 64 + 1);
    return lines.data();
}

}  // namespace

void set_threads(int count, const std::vector<std::vector<int>> &nodes) {
    std::lock_guard lock(team_mutex);
    // A library built with -ffast-math may have turned denormals off. New threads inherit this.
    std::fesetenv(FE_DFL_ENV);
    delete team;
    team = nullptr;
    if (count > 1) team = new Team(count, nodes);
    threads = std::max(count, 1), nodes_in_use = std::max<int>(nodes.size(), 1);
}

int thread_count() { return threads; }
int numa_nodes() { return nodes_in_use; }

void run_tasks(int64_t count, Task task, const void *context) {
    std::lock_guard lock(team_mutex);
    if (timer) return timer->run(count, task, context);
    if (team && count > 1) return team->run(count, task, context);
    for (int64_t i = 0; i < count; i++) task(context, i);
}

void start_timing_tasks() {
    std::lock_guard lock(team_mutex);
    timer.emplace();
}

std::vector<TimedJob> stop_timing_tasks() {
    std::lock_guard lock(team_mutex);
    timer.value().run(0, nullptr, nullptr);
    return std::exchange(timer, std::nullopt)->jobs;
}

void *scratch(int64_t bytes) { return buffer<0>(bytes); }
void *job_scratch(int64_t bytes) { return buffer<1>(bytes); }

}  // namespace draftmesh
