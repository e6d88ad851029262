"""AMD's driver on trees that follow the kernel's documentation. No real card has been read."""

import os
import shutil
import socket

import psutil
import pytest

from agent.analysis.checks.gpu_faults import crash_evidence, engine_fault
from agent.host.engine_usage import EngineUsage
from agent.host.gpus import vendors
from agent.host.gpus.probe import probe
from agent.render.describe import describe_gpu
from agent.schema.hardware import Gpu, gpu_fault, gpu_slowdown

GIB = 2**30
SENSORS = "hwmon/hwmon3"
FILES = {
    "vendor": "0x1002",
    "product_name": "AMD Instinct MI210",
    "gpu_busy_percent": 87,
    "mem_info_vram_total": 64 * GIB,
    "mem_info_vram_used": 48 * GIB,
    "power/runtime_status": "active",
    "power_dpm_force_performance_level": "auto",
    "pp_dpm_sclk": "0: 500Mhz\n1: 1700Mhz *",
    "current_link_speed": "16.0 GT/s PCIe",
    "max_link_speed": "32.0 GT/s PCIe",
    "current_link_width": 16,
    "max_link_width": 16,
    "ras/umc_err_count": "ue: 0\nce: 3\nde: 9",
    "ras/gfx_err_count": "ue: 0\nce: 1",
    "ras/gpu_vram_bad_pages": "",
    f"{SENSORS}/power1_average": 250_000_000,
    f"{SENSORS}/power1_cap": 300_000_000,
    f"{SENSORS}/power1_cap_default": 300_000_000,
    f"{SENSORS}/temp1_input": 61_000,
    f"{SENSORS}/temp1_crit": 100_000,
    f"{SENSORS}/temp2_input": 75_000,
    f"{SENSORS}/temp2_crit": 105_000,
    f"{SENSORS}/freq1_input": 1_650_000_000,
}


def write(folder, files):
    for name, value in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{value}\n")


def add_card(root, number, bus, driver="amdgpu"):
    """Return its device's folder, to which the card links as it does in sysfs."""
    address = f"0000:{bus:02x}:00.0"
    folder = root / f"sys/devices/pci0000:00/port{bus}/{address}"
    uevent = f"DRIVER={driver}\nPCI_ID=1002:740F\nPCI_SLOT_NAME={address}"
    identity = {"uevent": uevent, "unique_id": f"{0xA0 + bus:x}" + "c0ffee12345678"}
    write(folder, FILES | identity | {f"drm/renderD{128 + number}/dev": "226:128"})
    (card := root / f"sys/class/drm/card{number}").mkdir(parents=True)
    (card / "device").symlink_to(folder)
    return folder


@pytest.fixture
def root(monkeypatch, tmp_path):
    monkeypatch.setattr(vendors, "ROOT", tmp_path)
    return tmp_path


@pytest.fixture
def card(root):
    return add_card(root, 1, bus=3)


def read_one():
    (gpu,) = vendors.open_driver().read()
    return gpu


def test_a_card_fills_the_vendor_neutral_fields(card):
    assert read_one() == Gpu(
        uuid="GPU-a3c0ffee12345678",
        id="GPU-a3c0ffee12345678",
        name="AMD Instinct MI210",
        index=0,
        pci_bus_id="0000:03:00.0",
        memory_total=64 * GIB,
        memory_used=48 * GIB,
        utilization=0.87,
        power=250,
        power_limit=300,
        power_limit_default=300,
        temperature=61,
        throttle_reasons=[],
        clock=1650,
        clock_max=1700,
        ecc_corrected=4,
        ecc_uncorrected=0,
        pcie_generation=4,
        pcie_generation_max=5,
        pcie_width=16,
        pcie_width_max=16,
        lost=False,
        remap_pending=False,
        remap_failed=False,
    )
    assert "PCIe 4 x16" in describe_gpu(read_one())


def test_only_the_driver_s_own_cards_count_in_the_order_of_their_numbers(root):
    add_card(root, 0, bus=1, driver="ast")
    add_card(root, 10, bus=2)
    add_card(root, 9, bus=3)
    write(root / "sys/class/drm", {"card11/device/uevent": "MODALIAS=platform:amdgpu_xcp_0"})
    write(root / "sys/class/drm", {"card9-DP-1/device/uevent": "DRIVER=amdgpu"})
    found = [(gpu.index, gpu.pci_bus_id) for gpu in vendors.open_driver().read()]
    assert found == [(0, "0000:03:00.0"), (1, "0000:02:00.0")]


def test_a_driver_without_cards_gives_no_gpus_and_says_why(root):
    (root / "sys/module/amdgpu").mkdir(parents=True)
    driver = vendors.open_driver()
    assert driver.read() is None
    assert "AMD's driver" in driver.problem


@pytest.mark.parametrize("damage", ["absent", "failing", "empty", "garbled"])
def test_what_cannot_be_read_is_unknown(root, card, damage):
    (root / "sys/module/amdgpu").mkdir(parents=True)
    for name in {*FILES, "unique_id"} - {"product_name", "power_dpm_force_performance_level"}:
        (card / name).unlink()
        if damage == "failing":
            (card / name).mkdir()
        elif damage != "absent" and "bad_pages" not in name:
            (card / name).write_bytes(b"\xff-1\n" if damage == "garbled" else b"")
    (card / "product_name").unlink()
    (card / "power_dpm_force_performance_level").unlink()
    assert read_one() == Gpu(
        id=f"{socket.gethostname()}:0000:03:00.0",
        name="AMD GPU 1002:740f",
        index=0,
        pci_bus_id="0000:03:00.0",
        lost=False,
    )


def test_newer_cards_have_other_sensors(card):
    (card / SENSORS / "temp1_input").unlink()
    (card / SENSORS / "power1_average").rename(card / SENSORS / "power1_input")
    assert read_one().temperature == 75
    assert read_one().power == 250


def test_a_card_that_sleeps_or_is_reset_keeps_its_identity_and_is_not_woken(card):
    driver = vendors.open_driver()
    (awake,) = driver.read()
    write(card, {"power/runtime_status": "suspended"})
    (card / "unique_id").unlink()
    (asleep,) = driver.read()
    assert asleep.id == awake.id
    assert asleep.power_limit == 300
    assert {asleep.utilization, asleep.power, asleep.pcie_width, asleep.ecc_corrected} == {None}


def test_the_link_is_that_of_the_card_s_own_switch(card):
    write(card.parent, {"vendor": "0x1002", "current_link_width": 4, "max_link_width": 16})
    assert read_one().pcie_width == 4


@pytest.mark.parametrize(
    ("files", "slowdown"),
    [
        ({f"{SENSORS}/power1_average": 299_000_000}, None),
        ({f"{SENSORS}/temp2_input": 105_000}, "overheating (61 °C)"),
        ({f"{SENSORS}/power1_cap": 250_000_000}, "a power limit of 250 W (the default is 300 W)"),
        (
            {"power_dpm_force_performance_level": "low", f"{SENSORS}/freq1_input": 500_000_000},
            "a clock setting of 500 MHz (the maximum is 1700 MHz)",
        ),
    ],
)
def test_the_shared_checks_say_why_it_is_slow(card, files, slowdown):
    write(card, files)
    assert gpu_slowdown(read_one()) == slowdown


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        ({"ras/gpu_vram_bad_pages": "0x00000001 : 0x00001000 : R"}, None),
        ({"ras/gpu_vram_bad_pages": "0x00000001 : 0x00001000 : P"}, "remap_pending"),
        ({"ras/gpu_vram_bad_pages": "0x00000001 : 0x00001000 : F"}, "remap_failed"),
        ({"current_link_width": 63, "current_link_speed": "Unknown"}, "lost"),
    ],
)
def test_the_shared_checks_find_its_faults(card, files, fault):
    write(card, files)
    found = gpu_fault(read_one())
    assert (found and found.id) == fault


def test_only_a_new_uncorrected_error_is_a_fault(card):
    write(card, {"ras/umc_err_count": "ue: 2\nce: 0"})
    driver = vendors.open_driver()
    assert engine_fault(driver.read()) is None
    for unreadable_then_the_same in ("", "ue: 2\nce: 0"):
        write(card, {"ras/umc_err_count": unreadable_then_the_same})
        assert engine_fault(driver.read()) is None
    write(card, {"ras/umc_err_count": "ue: 3\nce: 0"})
    assert "reported an uncorrected ECC error" in engine_fault(driver.read()).text
    assert len(crash_evidence(driver.read())) == 1


def test_a_card_that_disappears_is_lost(root, card):
    driver = vendors.open_driver()
    (before,) = driver.read()
    shutil.rmtree(root / "sys/class/drm/card1")
    (after,) = driver.read()
    assert after.lost
    assert after.id == before.id


@pytest.fixture
def three_cards(root):
    for number in range(3):
        add_card(root, number, bus=number + 1)


def visible(environment):
    driver = vendors.open_driver()
    return [gpu.index for gpu in driver.visible_to(environment, driver.read(), os.getpid())]


@pytest.mark.parametrize(
    ("environment", "indices"),
    [
        ({}, [0, 1, 2]),
        ({"ROCR_VISIBLE_DEVICES": "2,0"}, [2, 0]),
        ({"ROCR_VISIBLE_DEVICES": "GPU-a2c0ffee12345678"}, [1]),
        ({"ROCR_VISIBLE_DEVICES": "1,2", "HIP_VISIBLE_DEVICES": "1"}, [2]),
        ({"HIP_VISIBLE_DEVICES": "0", "CUDA_VISIBLE_DEVICES": "1"}, [0]),
        ({"CUDA_VISIBLE_DEVICES": "1,7,2"}, [1]),
        ({"HIP_VISIBLE_DEVICES": "-1"}, []),
    ],
)
def test_the_variables_choose_the_cards(three_cards, environment, indices):
    assert visible(environment) == indices


def test_a_container_numbers_only_the_cards_that_it_was_given(root, three_cards):
    write(root / f"proc/{os.getpid()}/root/dev", {"dri/renderD129": "", "dri/renderD130": ""})
    assert visible({}) == [1, 2]
    assert visible({"HIP_VISIBLE_DEVICES": "0"}) == [1]


def test_each_partition_of_a_card_has_an_index(root, three_cards):
    nodes = root / "sys/class/kfd/kfd/topology/nodes"
    write(nodes, {"0/properties": "cpu_cores_count 64\nsimd_count 0\nlocation_id 0"})
    for node, location in enumerate((0x300, 0x301, 0x100), 1):
        properties = f"simd_count 152\nlocation_id {location}\ndomain 0\ndrm_render_minor 128"
        write(nodes, {f"{node}/properties": properties})
    assert visible({"HIP_VISIBLE_DEVICES": "0,1"}) == [2]
    assert visible({"HIP_VISIBLE_DEVICES": "2"}) == [0]


def test_a_process_uses_the_card_that_holds_its_memory_and_not_one_that_it_only_opened(
    root, three_cards
):
    def fdinfo(bus, memory):
        return f"pos:\t0\ndrm-driver:\tamdgpu\ndrm-pdev:\t0000:0{bus}:00.0\n{memory}"

    files = {
        "3": "pos:\t0\nflags:\t02",
        "7": fdinfo(1, "drm-memory-vram:\t12 KiB\ndrm-memory-gtt: \t2048 KiB"),
        "8": fdinfo(2, "drm-memory-vram:\t50331648 KiB"),
        "9": fdinfo(3, "drm-resident-vram:\t900 MiB"),
    }
    write(root / f"proc/{os.getpid()}/fdinfo", files)
    driver = vendors.open_driver()
    usage = EngineUsage(psutil.Process())
    usage.read()
    usage.mark_used(gpus := driver.read(), driver)
    assert [gpu.used for gpu in gpus] == [False, True, True]


def test_the_probe_refuses_a_card_whose_identity_it_cannot_check(card, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name)
    (result,) = probe([read_one()])
    assert "Only an NVIDIA GPU" in result.error
