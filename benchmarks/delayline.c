/*
 * delayline - TCP relays that put a distance between loopback addresses.
 *
 *     gcc -O2 -Wall -Wextra -pthread -o delayline delayline.c
 *     ./delayline DELAY_MS IPV4:PORT:TARGET_PORT...
 *
 * Each relay listens on IPV4:PORT, and passes connections on to IPV4:TARGET_PORT. An address
 * stands for a region: a connection that comes from another address is delayed in each direction,
 * and one from the same address is not. It prints a line once every relay listens.
 *
 * A relay written in Python would take much of a core from the nodes that are being measured.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

/* These bound what is in flight in one direction. At 40 ms they allow 800 MB a second. */
enum { RING_BYTES = 32 << 20, CHUNKS_MAX = 1 << 14, CHUNK_BYTES = 1 << 18, RELAYS_MAX = 64 };

typedef struct { double due_at; size_t size; } Chunk; /* An empty chunk marks the end. */
typedef struct { int fds[2]; double delay_s; atomic_int started, ended; } Connection;

static double now(void)
{
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

static void need(bool is_done, const char *what)
{
    if (!is_done) {
        perror(what);
        exit(1);
    }
}

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static bool write_all(int fd, const char *bytes, size_t size)
{
    for (ssize_t written; size; bytes += written, size -= written)
        if ((written = write(fd, bytes, size)) < 0)
            return false;
    return true;
}

/* Returns when either end has closed. Reading goes on while earlier chunks wait. */
static void carry(int from, int to, double delay_s, char *ring, Chunk *chunks)
{
    size_t first = 0, next = 0, taken = 0, given = 0; /* Two counts of chunks, and two of bytes. */
    bool is_open = true;
    for (;;) {
        for (; first < next && chunks[first % CHUNKS_MAX].due_at <= now(); first++) {
            size_t size = chunks[first % CHUNKS_MAX].size;
            if (!size || !write_all(to, ring + given % RING_BYTES, size))
                return;
            given += size;
        }
        if (first == next)
            taken = given = 0; /* A line with no delay then stays in the processor's cache. */
        size_t room = least(RING_BYTES - (taken - given), RING_BYTES - taken % RING_BYTES);
        bool can_read = is_open && room && next - first < CHUNKS_MAX;
        if (first < next) {
            struct pollfd source = { can_read ? from : -1, POLLIN, 0 };
            double wait_ms = (chunks[first % CHUNKS_MAX].due_at - now()) * 1000;
            if (poll(&source, 1, wait_ms > 0 ? (int)wait_ms + 1 : 0) <= 0)
                continue;
        }
        ssize_t size = read(from, ring + taken % RING_BYTES, least(room, CHUNK_BYTES));
        is_open = size > 0;
        chunks[next++ % CHUNKS_MAX] = (Chunk){ now() + delay_s, is_open ? size : 0 };
        taken += is_open ? size : 0;
    }
}

static void *run_direction(void *argument)
{
    Connection *c = argument;
    int side = c->started++, from = c->fds[side], to = c->fds[!side];
    char *ring = malloc(RING_BYTES);
    Chunk *chunks = malloc(CHUNKS_MAX * sizeof(Chunk));
    need(ring && chunks, "malloc");
    setsockopt(to, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
    carry(from, to, c->delay_s, ring, chunks);
    shutdown(to, SHUT_RDWR); /* This also ends the direction that runs the other way. */
    free(ring);
    free(chunks);
    if (c->ended++) {
        close(from);
        close(to);
        free(c);
    }
    return NULL;
}

static void pass_on(int listener, const struct sockaddr_in *target, double delay_s)
{
    struct sockaddr_in caller;
    int near = accept(listener, (struct sockaddr *)&caller, &(socklen_t){ sizeof caller });
    if (near < 0)
        return;
    int far = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(far, (const struct sockaddr *)target, sizeof *target)) {
        close(near);
        close(far);
        return;
    }
    Connection *c = malloc(sizeof *c);
    need(c, "malloc");
    bool is_distant = caller.sin_addr.s_addr != target->sin_addr.s_addr;
    *c = (Connection){ { near, far }, is_distant ? delay_s : 0, 0, 0 };
    for (int side = 0; side < 2; side++) {
        pthread_t thread;
        need(!pthread_create(&thread, NULL, run_direction, c), "pthread_create");
        pthread_detach(thread);
    }
}

static _Noreturn void usage(void)
{
    fputs("usage: delayline DELAY_MS IPV4:PORT:TARGET_PORT...\n", stderr);
    exit(2);
}

int main(int argc, char **argv)
{
    struct pollfd listeners[RELAYS_MAX];
    struct sockaddr_in targets[RELAYS_MAX];
    int count = argc - 2;
    if (count < 1 || count > RELAYS_MAX)
        usage();
    signal(SIGPIPE, SIG_IGN);
    for (int n = 0; n < count; n++) {
        char host[INET_ADDRSTRLEN];
        unsigned short port, target_port;
        struct sockaddr_in address = { .sin_family = AF_INET };
        if (sscanf(argv[n + 2], "%15[0-9.]:%hu:%hu", host, &port, &target_port) != 3
            || !inet_aton(host, &address.sin_addr))
            usage();
        int fd = socket(AF_INET, SOCK_STREAM, 0);
        address.sin_port = htons(port);
        setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int));
        need(!bind(fd, (struct sockaddr *)&address, sizeof address) && !listen(fd, 64), host);
        listeners[n] = (struct pollfd){ fd, POLLIN, 0 };
        targets[n] = address;
        targets[n].sin_port = htons(target_port);
    }
    puts("listening");
    fflush(stdout);
    while (poll(listeners, count, -1) > 0)
        for (int n = 0; n < count; n++)
            if (listeners[n].revents)
                pass_on(listeners[n].fd, &targets[n], atof(argv[1]) / 1000);
    perror("poll");
    return 1;
}
