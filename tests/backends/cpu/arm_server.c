// Runs under qemu for test_arm.py. It maps the file of arrays, says where, and then answers each line with a number.

#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int count, char **arguments)
{
    const int file = open(arguments[1], O_RDWR);
    void *const memory = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    char line[4096], text[4096];
    for (void *answer = memory; printf("%lu\n", (unsigned long)answer), fflush(stdout), fgets(line, sizeof line, stdin);) {
        unsigned long address, number;
        if (sscanf(line, "load %[^\n]", text) == 1) answer = dlopen(text, RTLD_NOW);
        else if (sscanf(line, "find %lu %s", &address, text) == 2) answer = dlsym((void *)address, text);
        else if (sscanf(line, "set %lu %lu", &address, &number) == 2) *(unsigned long *)address = number;
        else if (sscanf(line, "call %lu %lu", &address, &number) == 2) ((void (*)(void *, int))address)(memory, number);
        else return 1;
    }
    return 0;
}
