// Runs a kernel without Python: driver COMMON_BYTES PRIVATE_BYTES THREADS FILE...
// Each file is an array, which is updated in place. The structures are those of runtime.py.
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

extern struct { long signals, confirmed, threads, python_handler; int signal_pipe, job_pipe; } globals;
void kernel(void *call), *serve(void *pipe);
int run_on_memory(long *request);

int main(int argc, char **argv) {
    long common = atol(argv[1]), private = atol(argv[2]), threads = atol(argv[3]);
    long entry[] = {0, 0, (long)kernel, 0, common, private, threads};
    long request[256] = {(long)entry, threads, 0, common + threads * private};
    for (int k = 4; k < argc; k++) {
        int file = open(argv[k], O_RDWR);
        long size = lseek(file, 0, SEEK_END);
        request[k] = (long)mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    }
    int jobs[2];
    if (pipe(jobs)) return 1;
    globals.job_pipe = jobs[1];
    for (pthread_t helper; --threads;) pthread_create(&helper, 0, serve, (void *)(long)jobs[0]);
    return run_on_memory(request);
}
