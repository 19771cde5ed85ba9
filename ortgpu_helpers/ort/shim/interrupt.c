// Holds Ctrl-C back while the main thread is inside ORT. Python's handler could not run there, or
// would run at any point of a callback. A press is counted instead, and wakes a thread that can
// stop the run. Only the main thread calls these functions.
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>

#include "shim.h"

EXPORT atomic_int ortgpu_presses;  // held back so far; Python clears it
EXPORT atomic_int ortgpu_abandoned;  // Python sets it while it has given up a run
EXPORT atomic_int ortgpu_holding;  // Python clears it while the user's own code runs
EXPORT void (*ortgpu_on_press)(void);  // a gate
static struct sigaction previous;
static int depth;
static bool installed, watching;
static sem_t pressed;

static void* watch(void* unused) {
  for (;;)
    if (!sem_wait(&pressed)) ortgpu_on_press();
  return NULL;
}

static void after_fork(void) { watching = false; }

static void start_watching(void) {
  pthread_t thread;
  sem_init(&pressed, 0, 0);
  watching = !pthread_create(&thread, NULL, watch, NULL) && !pthread_detach(thread);
}

__attribute__((constructor)) static void on_load(void) { pthread_atfork(NULL, NULL, after_fork); }

static void on_interrupt(int signal) {
  if (!ortgpu_holding) {
    previous.sa_handler(signal);
    return;
  }
  const int saved = errno;
  ortgpu_presses++;
  sem_post(&pressed);
  errno = saved;
}

EXPORT void ortgpu_hold(void) {
  ortgpu_holding = 1;
  if (depth++) return;
  if (!watching) start_watching();
  ortgpu_presses = 0;
  // The handler is mostly the one of the run before, and then one system call will do.
  const struct sigaction last = previous;
  struct sigaction wanted = last;
  wanted.sa_handler = on_interrupt;
  sigaction(SIGINT, installed ? &wanted : NULL, &previous);
  if (installed && previous.sa_handler == last.sa_handler && previous.sa_flags == last.sa_flags) return;
  installed = !(previous.sa_flags & SA_SIGINFO) && previous.sa_handler != SIG_DFL && previous.sa_handler != SIG_IGN;
  wanted = previous;
  if (installed) wanted.sa_handler = on_interrupt;
  sigaction(SIGINT, &wanted, NULL);
}

// Returns the presses that were held back.
EXPORT int ortgpu_release(void) {
  ortgpu_holding = 0;
  if (depth && !--depth && installed) {
    struct sigaction found;
    sigaction(SIGINT, &previous, &found);
    if (found.sa_handler != on_interrupt) sigaction(SIGINT, &found, NULL);  // A custom op set its own.
  }
  return ortgpu_presses;
}
