/* `co`, where there is a C compiler: offer the words to a sharing process, and leave what none takes to `co-python`.
 *
 * launcher.py is its twin, and sharing_server.py describes the exchange.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

enum { DECLINED = -1, ANSWER_MS = 3000, NUDGE_MS = 200 };

static int control, wants_signals;
static volatile sig_atomic_t caught;

/* Closing our half tells the process to end the remote command, just as our death would. */
static void on_signal(int number) {
    caught = number;
    shutdown(control, SHUT_WR);
}

/* Do what the signal does to a process that does not catch it. */
static void obey(int number) {
    struct sigaction before, plain = {.sa_handler = SIG_DFL};
    sigaction(number, &plain, &before);
    raise(number);
    sigaction(number, &before, NULL);
}

static void pass_on(int number) {
    int saved = errno;
    unsigned char byte = number;
    if (number != SIGWINCH && number != SIGTSTP && number != SIGCONT) caught = number;
    send(control, &byte, 1, MSG_NOSIGNAL);
    if (number == SIGTSTP) {
        obey(number);
        pass_on(SIGCONT);
    }
    errno = saved;
}

static int send_with(const char *data, size_t size, const int *fds, size_t count) {
    union { struct cmsghdr header; char space[CMSG_SPACE(3 * sizeof(int))]; } rights = {
        .header = {.cmsg_len = CMSG_LEN(count * sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    struct iovec part = {(void *)data, size};
    struct msghdr message = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = CMSG_SPACE(count * sizeof(int))};
    memcpy(CMSG_DATA(&rights.header), fds, count * sizeof(int));
    return sendmsg(control, &message, MSG_NOSIGNAL) >= 0;
}

/* Wake the process in case it has been stopped, since no timeout or signal of ours would hold meanwhile. */
static void nudge(void) {
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(control, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.pid > 0) kill(peer.pid, SIGCONT);
}

/* The process's next byte, or -1 if none comes. It has ANSWER_MS. A patient wait counts them only once we
 * have hung up. */
static int receive(int is_patient) {
    struct pollfd readable = {.fd = control, .events = POLLIN};
    unsigned char byte;
    for (int left = ANSWER_MS; left > 0 && poll(&readable, 1, NUDGE_MS) <= 0; nudge())
        if ((caught && !wants_signals) || !is_patient) left -= NUDGE_MS;
    return read(control, &byte, 1) == 1 ? byte : -1;
}

static int wait_for_exit_code(void) {
    const int numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGWINCH, SIGTSTP};
    sigset_t ending;
    sigemptyset(&ending);
    for (int i = 0; i < (wants_signals ? 6 : 4); i++) {
        struct sigaction before, action = {.sa_handler = on_signal, .sa_flags = SA_RESETHAND};
        if (wants_signals) action = (struct sigaction){.sa_handler = pass_on, .sa_flags = SA_NODEFER};
        if (sigaction(numbers[i], NULL, &before) == 0 && before.sa_handler != SIG_IGN) /* as under nohup */
            sigaction(numbers[i], &action, NULL);
        sigaddset(&ending, numbers[i]);
    }
    sigprocmask(SIG_UNBLOCK, &ending, NULL);
    int code = receive(1);
    if (caught && !wants_signals) return 128 + caught;
    if (code >= 0) return code;
    if (caught) obey(caught); /* it killed the verb */
    fputs("co: the sharing process ended. The outcome is unknown: the call was not sent again\n", stderr);
    return 255;
}

/* The verb's exit code, or DECLINED if no process took it, in which case nothing has run. */
static int hand_over(const char *installation, char **words) {
    const char *home = getenv("HOME"), *share = getenv("CO_SHARE");
    const int streams[] = {0, 1, 2};
    char folder[PATH_MAX], *request;
    size_t size;
    struct stat owner;
    if (!home || (share && !strcmp(share, "0"))) return DECLINED;
    for (int fd = 0; fd < 3; fd++)
        if (fcntl(fd, F_GETFD) < 0) return DECLINED;

    snprintf(folder, sizeof folder, "%s/.co/share", home);
    DIR *listing = opendir(folder);
    int lock = listing ? openat(dirfd(listing), "lock", O_RDWR | O_CLOEXEC) : -1;
    if (lock < 0 || fstat(lock, &owner) || owner.st_uid != geteuid()) return DECLINED;

    FILE *text = open_memstream(&request, &size);
    if (!text) return DECLINED;
    fputs(installation, text);
    for (; *words; words++) fprintf(text, "%c%s", '\0', *words);
    if (fclose(text)) return DECLINED;

    for (struct dirent *entry; (entry = readdir(listing)); close(control)) {
        struct sockaddr_un address = {.sun_family = AF_UNIX};
        size_t length = snprintf(address.sun_path, sizeof address.sun_path, "%s/%s", folder, entry->d_name);
        int is_socket = strstr(entry->d_name, ".sock") && length < sizeof address.sun_path;
        control = is_socket ? socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0) : -1;
        if (control >= 0 && connect(control, (struct sockaddr *)&address, sizeof address) == 0 &&
            send_with(request, size, &lock, 1) && (wants_signals = receive(0)) >= 0 && send_with("", 1, streams, 3))
            return wait_for_exit_code();
    }
    return DECLINED;
}

int main(int argc, char **argv) {
    char path[PATH_MAX + sizeof "/co-python"] = "";
    if (readlink("/proc/self/exe", path, PATH_MAX) < 0) {
        perror("co: cannot find its own folder, so run co-python in its place: /proc/self/exe");
        return 1;
    }
    *strrchr(path, '/') = '\0';
    int code = argc > 1 ? hand_over(path, argv + 1) : DECLINED;
    if (code != DECLINED) return code;
    execv(strcat(path, "/co-python"), argv);
    fprintf(stderr, "co: cannot run %s: %s. Install connectonion-exec again.\n", path, strerror(errno));
    return 1;
}
