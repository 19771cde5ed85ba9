// Lets Ctrl-C stop a run that never enters Python. While the watched thread runs a model, SIGINT
// first sets the run's terminate flag and then goes on to Python's handler.
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>

#include "shim.h"

EXPORT word ortgpu_watched_thread;  // set from Python for the length of a run
static void* volatile watched_options;
static struct sigaction previous;

static void on_interrupt(int signal) {
  void* options = watched_options;
  if (options) ortgpu_api.RunOptionsSetTerminate(options);  // It only stores a flag.
  previous.sa_handler(signal);
}

static bool is_watched(void) { return (word)pthread_self() == ortgpu_watched_thread; }

EXPORT void* ortgpu_on_run_start(void* provider, void* options) {
  if (!is_watched() || watched_options) return NULL;
  sigaction(SIGINT, NULL, &previous);
  if (previous.sa_flags & SA_SIGINFO || previous.sa_handler == SIG_DFL || previous.sa_handler == SIG_IGN) return NULL;
  struct sigaction ours = previous;
  ours.sa_handler = on_interrupt;
  watched_options = options;
  sigaction(SIGINT, &ours, NULL);
  return NULL;
}

// Python calls this too, after each run, in case ORT did not.
EXPORT void* ortgpu_on_run_end(void* provider, void* options) {
  if (!is_watched() || !watched_options || (options && options != watched_options)) return NULL;
  sigaction(SIGINT, &previous, NULL);
  watched_options = NULL;
  return NULL;
}
