// A simulated libnvidia-ml.so.1 with two GPUs, which the real Python binding can load.
// The second GPU has no ECC, as a consumer card has none. What is not here is "not found", as in an
// old driver. The file that SIMULATED_GPU_PROCESSES names has the ids of the second GPU's processes.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
enum { GPU_COUNT = 2, MOST_PROCESSES = 16 };

typedef unsigned long long u64;
typedef const struct { const char *uuid, *bus; int has_ecc; } Gpu;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory;
typedef struct { char legacy_bus[16]; unsigned numbers[5]; char bus[32]; } Pci;
typedef struct { unsigned pid; u64 memory; unsigned instance, compute_instance; } Process;

static const u64 MIB = 1 << 20;
static Gpu gpus[GPU_COUNT] = {
    {"GPU-aaaaaaaa-0000-0000-0000-000000000000", "00000000:01:00.0", 1},
    {"GPU-bbbbbbbb-0000-0000-0000-000000000000", "00000000:02:00.0", 0},
};

#define FIGURE(function, value) \
    int function(Gpu *gpu, unsigned *figure) { *figure = value; return OK; }
#define FIGURE_OF_A_PART(function, value) \
    int function(Gpu *gpu, unsigned part, unsigned *figure) { *figure = value; return OK; }

FIGURE(nvmlDeviceGetPowerUsage, 71500)
FIGURE(nvmlDeviceGetEnforcedPowerLimit, 300000)
FIGURE(nvmlDeviceGetPowerManagementDefaultLimit, 350000)
FIGURE(nvmlDeviceGetCurrPcieLinkGeneration, 3)
FIGURE(nvmlDeviceGetMaxPcieLinkGeneration, 4)
FIGURE(nvmlDeviceGetCurrPcieLinkWidth, 8)
FIGURE(nvmlDeviceGetMaxPcieLinkWidth, 16)
// Its result is a structure that begins with the share of the time in which a kernel ran.
FIGURE(nvmlDeviceGetUtilizationRates, 40)
FIGURE_OF_A_PART(nvmlDeviceGetTemperature, 45)
FIGURE_OF_A_PART(nvmlDeviceGetClockInfo, 1200)
FIGURE_OF_A_PART(nvmlDeviceGetMaxClockInfo, 2500)

int nvmlInitWithFlags(unsigned flags) { return OK; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = GPU_COUNT;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **gpu) {
    if (index >= GPU_COUNT) return INVALID_ARGUMENT;
    *gpu = &gpus[index];
    return OK;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Gpu **gpu) {
    for (*gpu = gpus; *gpu < gpus + GPU_COUNT; ++*gpu)
        if (strcmp((*gpu)->uuid, uuid) == 0) return OK;
    return NOT_FOUND;
}

int nvmlDeviceGetUUID(Gpu *gpu, char *text, unsigned size) {
    snprintf(text, size, "%s", gpu->uuid);
    return OK;
}

int nvmlDeviceGetName(Gpu *gpu, char *text, unsigned size) {
    snprintf(text, size, "Simulated GPU");
    return OK;
}

int nvmlDeviceGetPciInfo_v3(Gpu *gpu, Pci *pci) {
    snprintf(pci->bus, sizeof pci->bus, "%s", gpu->bus);
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(Gpu *gpu, Memory *memory) {
    memory->total = 46068 * MIB;
    memory->reserved = 608 * MIB + MIB / 2;
    memory->used = 2000 * MIB;
    memory->free = memory->total - memory->reserved - memory->used;
    return OK;
}

int nvmlDeviceGetTotalEccErrors(Gpu *gpu, unsigned is_uncorrected, unsigned period, u64 *count) {
    *count = is_uncorrected ? 0 : 7;
    return gpu->has_ecc ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *gpu, unsigned *count, Process *processes) {
    unsigned room = *count, found = 0, pids[MOST_PROCESSES];
    const char *path = getenv("SIMULATED_GPU_PROCESSES");
    FILE *file = path && gpu == &gpus[1] ? fopen(path, "r") : NULL;
    while (file && found < MOST_PROCESSES && fscanf(file, "%u", &pids[found]) == 1) found++;
    if (file) fclose(file);
    *count = found;
    if (found > room) return INSUFFICIENT_SIZE;
    for (unsigned index = 0; index < found; index++) processes[index].pid = pids[index];
    return OK;
}
