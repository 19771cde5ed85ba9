// Lets Ctrl-C stop a run while the main thread is inside ONNX Runtime (ORT), where no Python handler can run.
//
// For the length of the call, our C handler of SIGINT stands in front of the program's. It passes each press on,
// counts it, and wakes a watcher thread. That thread calls ort/interrupts.py, which tells ORT to stop the run.
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>

#include "shim.h"

EXPORT atomic_int ortgpu_presses;
EXPORT atomic_int ortgpu_abandoned;
EXPORT void (*ortgpu_on_press)(void);  // the gate that the watcher calls; Python sets it

static struct sigaction program_action;  // what SIGINT did when our handler last took its place
static bool is_chained;                  // The last `watch_ctrl_c` put our handler in front of `program_action`.
static bool has_watcher;
static sem_t pressed;  // Posting a semaphore is one of the few things that a signal handler may do.

static void* watcher_main(void* unused) {
  for (;;)
    if (sem_wait(&pressed) == 0 && ortgpu_on_press) ortgpu_on_press();
  return NULL;
}

static void start_watcher(void) {
  pthread_t thread;
  sem_init(&pressed, 0, 0);
  has_watcher = pthread_create(&thread, NULL, watcher_main, NULL) == 0 && pthread_detach(thread) == 0;
}

static void on_interrupt(int signal) {
  const int saved_errno = errno;
  ortgpu_presses++;
  program_action.sa_handler(signal);
  sem_post(&pressed);
  errno = saved_errno;
}

// Returns whether SIGINT goes to a function with one parameter, as it does when Python handles it.
static bool has_plain_handler(const struct sigaction* action) {
  return !(action->sa_flags & SA_SIGINFO) && action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN;
}

static struct sigaction with_our_handler(struct sigaction action) {
  action.sa_handler = on_interrupt;
  return action;
}

void watch_ctrl_c(void) {
  if (!has_watcher) start_watcher();

  // The program's action is nearly always the same as in the last run. Assuming so saves a system call.
  const struct sigaction guess = with_our_handler(program_action);
  struct sigaction current;
  sigaction(SIGINT, is_chained ? &guess : NULL, &current);
  if (current.sa_handler == on_interrupt) return;  // This process was forked during a run.
  const bool unchanged = current.sa_handler == program_action.sa_handler && current.sa_flags == program_action.sa_flags;
  if (is_chained && unchanged) return;

  is_chained = has_plain_handler(&current);
  if (is_chained) program_action = current;
  const struct sigaction wanted = is_chained ? with_our_handler(current) : current;
  sigaction(SIGINT, &wanted, NULL);
}

void stop_watching_ctrl_c(void) {
  if (!is_chained) return;
  struct sigaction current;
  sigaction(SIGINT, &program_action, &current);
  // If a custom op has set another handler during the run, that one stays.
  if (current.sa_handler != on_interrupt) sigaction(SIGINT, &current, NULL);
}

// A forked child has none of its parent's threads.
static void after_fork(void) { has_watcher = false; }

__attribute__((constructor)) static void on_load(void) { pthread_atfork(NULL, NULL, after_fork); }
