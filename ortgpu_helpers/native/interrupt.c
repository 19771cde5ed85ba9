// Watches for Ctrl-C while the main thread is inside ORT, where Python's handler cannot run. A
// press reaches Python as ever, but is also counted, and wakes a thread that can stop the run.
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>

#include "shim.h"

EXPORT atomic_int ortgpu_presses;  // those that Python's handler has yet to hear of
EXPORT atomic_int ortgpu_abandoned;  // Python sets it while it has given up a run
EXPORT void (*ortgpu_on_press)(void);  // a gate
static struct sigaction previous;
static bool installed, has_thread;
static sem_t pressed;

static void* await_presses(void* unused) {
  for (;;)
    if (!sem_wait(&pressed) && ortgpu_on_press) ortgpu_on_press();
  return NULL;
}

static void start_thread(void) {
  pthread_t thread;
  sem_init(&pressed, 0, 0);
  has_thread = !pthread_create(&thread, NULL, await_presses, NULL) && !pthread_detach(thread);
}

static void on_interrupt(int signal) {
  const int saved = errno;
  ortgpu_presses++;
  previous.sa_handler(signal);
  sem_post(&pressed);
  errno = saved;
}

void watch_ctrl_c(void) {
  if (!has_thread) start_thread();
  // The handler is mostly the one of the run before, and then one system call will do.
  const struct sigaction last = previous;
  struct sigaction wanted = last, current;
  wanted.sa_handler = on_interrupt;
  sigaction(SIGINT, installed ? &wanted : NULL, &current);
  if (current.sa_handler == on_interrupt) return;  // This is a child, forked during a run.
  if (installed && current.sa_handler == last.sa_handler && current.sa_flags == last.sa_flags) return;
  installed = !(current.sa_flags & SA_SIGINFO) && current.sa_handler != SIG_DFL && current.sa_handler != SIG_IGN;
  wanted = current;
  if (installed) previous = current, wanted.sa_handler = on_interrupt;
  sigaction(SIGINT, &wanted, NULL);
}

void stop_watching_ctrl_c(void) {
  if (!installed) return;
  struct sigaction current;
  sigaction(SIGINT, &previous, &current);
  if (current.sa_handler != on_interrupt) sigaction(SIGINT, &current, NULL);  // A custom op set its own.
}

static void after_fork(void) { has_thread = false; }

__attribute__((constructor)) static void on_load(void) { pthread_atfork(NULL, NULL, after_fork); }
