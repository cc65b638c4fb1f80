// Makes thumbnails. The hot spot: blur() sums a whole square for each pixel, where two passes would do.
#include <err.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SIDE = 400, BOX = 17, STEP = 8 };
static unsigned char photo[SIDE + BOX][SIDE + BOX], blurred[SIDE][SIDE];

__attribute__((noinline)) static void load_photo(void) {
    for (int y = 0; y < SIDE + BOX; y++)
        for (int x = 0; x < SIDE + BOX; x++) photo[y][x] = rand();
}

__attribute__((noinline)) static void blur(void) {
    for (int y = 0; y < SIDE; y++)
        for (int x = 0; x < SIDE; x++) {
            int sum = 0;
            for (int cell = 0; cell < BOX * BOX; cell++) sum += photo[y + cell / BOX][x + cell % BOX];
            blurred[y][x] = sum / (BOX * BOX);
        }
}

__attribute__((noinline)) static void send_thumbnail(int client) {
    unsigned char small[SIDE / STEP][SIDE / STEP];
    load_photo();
    blur();
    for (int y = 0; y < SIDE; y += STEP)
        for (int x = 0; x < SIDE; x += STEP) small[y / STEP][x / STEP] = blurred[y][x];
    dprintf(client, "HTTP/1.0 200 OK\r\n\r\nP5 %d %d 255\n", SIDE / STEP, SIDE / STEP);
    if (write(client, small, sizeof small) < 0) warn("write");
}

int main(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(8080)};
    int server = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(server, (struct sockaddr *)&address, sizeof address) || listen(server, 16)) err(1, "listen");
    signal(SIGPIPE, SIG_IGN);
    for (;;) {
        char request[8192];
        int client = accept(server, NULL, NULL);
        if (read(client, request, sizeof request) > 0) send_thumbnail(client);
        close(client);
    }
}
