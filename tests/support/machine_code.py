"""Reads a compiled GEMM's disassembly: its registers, its stack and its main loop."""

import heapq
import re
import subprocess
import tempfile

import triton

# FFMA is not among them, so an FP32 tile has no main loop here.
MMA = re.compile(r"\b(HMMA|HGMMA|UTCHMMA|v_mfma_)")
SPILL = re.compile(r"\b(LDL|STL|scratch_load|scratch_store)|Folded (Spill|Reload)")
_LABEL = re.compile(r"(\.L\w+):")
_JUMP = re.compile(r"\b(?:BRA|s_c?branch)\S* .*?(\.L\w+)")
_NEVER_FALLS_THROUGH = re.compile(r"BRA `|EXIT|s_branch|s_endpgm")


def _run(tool, flag, binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        return subprocess.run([tool.path, flag, file.name], capture_output=True, text=True, check=True).stdout


def usage(binary):
    """Returns a thread's registers and its bytes of stack."""
    if "amdgcn" in binary.asm:
        keys = "vgpr_count", "private_segment_fixed_size"
        return [int(re.search(rf"\.{key}:\s+(\d+)", binary.asm["amdgcn"])[1]) for key in keys]
    text = _run(triton.knobs.nvidia.cuobjdump, "-res-usage", binary)
    return [int(number) for number in re.search(r"REG:(\d+) STACK:(\d+)", text).groups()]


def disassemble(binary):
    """Returns the labels and instructions."""
    if "amdgcn" in binary.asm:
        return re.findall(r"^(?:\t(?=[a-z])|(?=\.LBB))(.*)", binary.asm["amdgcn"], re.MULTILINE)
    text = _run(triton.knobs.nvidia.nvdisasm, "-c", binary)
    return re.findall(r"^(?:\s+/\*\w+\*/\s+|(?=\.L\w+:))(.*)", text, re.MULTILINE)


def _basic_blocks(lines):
    """Returns the instructions of each block, and the numbers of the blocks that can follow it."""
    blocks, numbers = [[]], {}
    for line in lines:
        if label := _LABEL.match(line):
            numbers[label[1]] = len(blocks)
            blocks.append([])
        else:
            blocks[-1].append(line)
            if _JUMP.search(line) or _NEVER_FALLS_THROUGH.match(line):
                blocks.append([])
    successors = []
    for number, block in enumerate(blocks):
        last = block[-1] if block else ""
        following = [numbers[jump[1]]] if (jump := _JUMP.search(last)) else []
        if number + 1 < len(blocks) and not _NEVER_FALLS_THROUGH.match(last):
            following.append(number + 1)
        successors.append(following)
    return blocks, successors


def _shortest_cycle(start, blocks, successors):
    paths, seen = [(0, [following]) for following in sorted(successors[start])], set()
    while paths:
        length, path = heapq.heappop(paths)
        if path[-1] == start:
            return path
        if path[-1] not in seen:
            seen.add(path[-1])
            for following in successors[path[-1]]:
                heapq.heappush(paths, (length + len(blocks[path[-1]]), [*path, following]))
    return []


def main_loop(lines):
    """Returns the instructions of the shortest cycle through an MMA, or none if no MMA is in a loop.

    A range of addresses would not do, since a persistent program's loop also holds its epilogue, behind a branch. A
    longer cycle through other MMAs is the loop over tiles, around a step that the compiler has peeled.
    """
    blocks, successors = _basic_blocks(lines)
    with_mmas = [number for number, block in enumerate(blocks) if any(map(MMA.search, block))]
    cycles = [sorted(_shortest_cycle(number, blocks, successors)) for number in with_mmas]
    return min(
        ([line for number in cycle for line in blocks[number]] for cycle in cycles if cycle), key=len, default=[]
    )
