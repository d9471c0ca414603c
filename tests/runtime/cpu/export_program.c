/* A program with several exported kernels. Each argument names a scenario; test_export_programs.py runs them. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "relay.h"
#include "square.h"
#include "square_again.h"

#define REQUIRE(condition) \
    if (!(condition)) printf("line %d: %s\n", __LINE__, tilewright_last_error()), exit(1)

enum { COUNT = 1 << 20, BLOCKS = 50, WIDTH = 1 << 14 };
typedef int squaring(DLTensor *, DLTensor *, DLTensor *);

static DLTensor vector(void *data, uint8_t code, int64_t *size) {
    DLTensor tensor = {data, {kDLCPU, 0}, 1, {code, 32, 1}, size, NULL, 0};
    return tensor;
}

static float total;

static void check_squares(squaring *kernel) {
    int64_t count = COUNT, one = 1;
    float *x = malloc(COUNT * sizeof *x), *y = malloc(COUNT * sizeof *y);
    for (int i = 0; i < COUNT; i++) x[i] = (float)(i % 1001), y[i] = -1;
    DLTensor in = vector(x, kDLFloat, &count), out = vector(y, kDLFloat, &count), sum = vector(&total, kDLFloat, &one);
    REQUIRE(kernel(&in, &out, &sum) == 0);
    for (int i = 0; i < COUNT; i++) REQUIRE(y[i] == x[i] * x[i]);
    free(x), free(y);
}

/* Each block waits for the next one's row. With `is_broken`, the last waits too. */
static int run_relay(bool is_broken) {
    static int32_t rows[BLOCKS * WIDTH];
    int32_t flags[BLOCKS + 1] = {0};
    int64_t size = BLOCKS * WIDTH, flag_count = BLOCKS + 1;
    flags[BLOCKS] = !is_broken;
    DLTensor flag_tensor = vector(flags, kDLInt, &flag_count), row_tensor = vector(rows, kDLInt, &size);
    int status = relay(&flag_tensor, &row_tensor);
    for (int i = 0; i < size && status == 0; i++) REQUIRE(rows[i] == (BLOCKS - i / WIDTH) * (i % WIDTH));
    return status;
}

/* Those that have the main thread's affinity. Linux lists a thread for a moment after it has been joined. */
static int thread_count(void) {
    enum { PF_EXITING = 4 };
    int count = 0;
    cpu_set_t ours, theirs;
    sched_getaffinity(0, sizeof ours, &ours);
    DIR *tasks = opendir("/proc/self/task");
    for (struct dirent *task; (task = readdir(tasks));) {
        char path[64];
        unsigned flags;
        int id = atoi(task->d_name);
        snprintf(path, sizeof path, "/proc/self/task/%d/stat", id);
        FILE *file = fopen(path, "r");
        if (!file) continue;
        if (fscanf(file, "%*d %*s %*s %*d %*d %*d %*d %*d %u", &flags) == 1 && !(flags & PF_EXITING))
            count += sched_getaffinity(id, sizeof theirs, &theirs) == 0 && CPU_EQUAL(&ours, &theirs);
        fclose(file);
    }
    closedir(tasks);
    return count;
}

static void results(void) {
    DLTensor none = {0};
    if (square(&none, &none, &none) == TILEWRIGHT_DEVICE_ERROR) puts(tilewright_last_error()), exit(0);
    for (int round = 0; round < 2; round++) {
        check_squares(square), check_squares(square_again);
        REQUIRE(run_relay(false) == 0);
        usleep(20000); /* The helpers fall asleep. */
    }
}

static void all_but_square(void) {
    check_squares(square_again);
    REQUIRE(run_relay(false) == 0);
}

static void threads(void) { printf("%d\n", thread_count()); }

static void pin(void) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    REQUIRE(sched_setaffinity(0, sizeof one, &one) == 0);
}

static void *pinned_caller(void *unused) {
    pin(), check_squares(square);
    return unused;
}

static void pinned_thread(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, pinned_caller, NULL), pthread_join(thread, NULL);
}

static void *caller(void *number) {
    int64_t size = 1;
    char expected[64];
    DLTensor wrong = vector(NULL, kDLFloat, &size);
    wrong.ndim = 2 + (int)(size_t)number;
    REQUIRE(*tilewright_last_error() == 0 && square(&wrong, &wrong, &wrong) == TILEWRIGHT_ARGUMENT_ERROR);
    for (int round = 0; round < 5; round++) check_squares(round % 2 ? square : square_again);
    snprintf(expected, sizeof expected, "square: `X`: expected rank 1, got rank %d", wrong.ndim);
    REQUIRE(strcmp(tilewright_last_error(), expected) == 0);
    return NULL;
}

static void concurrent(void) {
    pthread_t callers[4];
    total = 0;
    for (size_t i = 0; i < 4; i++) pthread_create(&callers[i], NULL, caller, (void *)i);
    for (size_t i = 0; i < 4; i++) pthread_join(callers[i], NULL);
    REQUIRE(total == 4 * 5 * (COUNT / 1024));
}

struct call {
    void (*work)(void *);
    void *job;
};

static void *make_call(void *call) {
    ((struct call *)call)->work(((struct call *)call)->job);
    return NULL;
}

static void on_new_threads(void *most, void (*work)(void *), void *job, int workers) {
    pthread_t pool[5];
    struct call call = {work, job};
    REQUIRE(workers <= 5);
    for (int i = 0; i < workers; i++) pthread_create(&pool[i], NULL, make_call, &call);
    for (int i = 0; i < workers; i++) pthread_join(pool[i], NULL);
    if (workers > *(int *)most) *(int *)most = workers;
}

static void one_by_one(void *most, void (*work)(void *), void *job, int workers) {
    for (int i = 0; i < workers; i++) work(job);
    if (workers > *(int *)most) *(int *)most = workers;
}

static void own_pool(void) {
    tilewright_run_workers *pools[] = {on_new_threads, one_by_one};
    for (int i = 0; i < 2; i++) {
        int most = 0;
        tilewright_set_thread_pool(pools[i], &most, 5);
        REQUIRE(run_relay(false) == 0 && most > 1);
        results();
        REQUIRE(most == 5);
    }
    tilewright_set_thread_pool(NULL, NULL, 0);
}

static void six_threads(void) { tilewright_set_thread_pool(NULL, NULL, 6); }

static void *keep_calling(void *must_stop) {
    while (!__atomic_load_n((int *)must_stop, __ATOMIC_RELAXED)) check_squares(square);
    return NULL;
}

static void forks(void) {
    pthread_t busy;
    int must_stop = 0, status, expected = thread_count();
    pthread_create(&busy, NULL, keep_calling, &must_stop);
    for (int i = 0; i < 10; i++) {
        if (fork() == 0) {
            alarm(60), check_squares(square_again);
            exit(thread_count() != expected);
        }
        REQUIRE(wait(&status) > 0 && status == 0);
    }
    __atomic_store_n(&must_stop, 1, __ATOMIC_RELAXED), pthread_join(busy, NULL);
}

/* A helper that could take the signal would end the process. */
static void signals(void) {
    sigset_t wanted;
    int number;
    sigemptyset(&wanted), sigaddset(&wanted, SIGUSR1), pthread_sigmask(SIG_BLOCK, &wanted, NULL);
    kill(getpid(), SIGUSR1), usleep(20000);
    REQUIRE(sigwait(&wanted, &number) == 0);
}

static void deadlock(void) {
    REQUIRE(run_relay(true) == TILEWRIGHT_KERNEL_ERROR);
    puts(tilewright_last_error());
}

#ifdef STARVED
/* The linker sends the kernels' requests for threads and memory here. */
static bool has_memory;
int __real_posix_memalign(void **, size_t, size_t);
int __wrap_posix_memalign(void **at, size_t alignment, size_t size) {
    return has_memory ? __real_posix_memalign(at, alignment, size) : ENOMEM;
}
int __wrap_pthread_create(pthread_t *thread) { return *thread = 1, EAGAIN; }

static void starve(void) {
    REQUIRE(run_relay(false) == TILEWRIGHT_OUT_OF_MEMORY);
    puts(tilewright_last_error());
    has_memory = true;
}
#endif

#ifdef LIBRARY
static void unload(void) {
    for (int round = 0; round < 3; round++) {
        squaring *kernel;
        void *library = dlopen(LIBRARY, RTLD_NOW);
        *(void **)&kernel = dlsym(library, "square");
        check_squares(kernel), threads();
        dlclose(library), threads();
    }
}
#endif

int main(int count, char **words) {
#define SCENARIO(name) if (strcmp(words[i], #name) == 0) name(); else
    for (int i = 1; i < count; i++) {
#ifdef STARVED
        SCENARIO(starve)
#endif
#ifdef LIBRARY
        SCENARIO(unload)
#endif
        SCENARIO(results) SCENARIO(all_but_square) SCENARIO(threads) SCENARIO(pin) SCENARIO(pinned_thread)
        SCENARIO(concurrent) SCENARIO(own_pool) SCENARIO(six_threads) SCENARIO(forks) SCENARIO(signals)
        SCENARIO(deadlock) return 2;
        fflush(stdout);
    }
    return 0;
}
