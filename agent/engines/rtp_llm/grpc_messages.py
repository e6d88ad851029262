"""The few fields of RTP-LLM's GenerateStreamCall that a load test needs."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from agent.engines.generation import Ask, Chunk
from parsers.engines.rtp_llm.requests import kind_of

PATH = "/RpcService/GenerateStreamCall"
# It holds a bare ErrorDetail, not a google.rpc.Status.
ERROR_TRAILER = "grpc-status-details-bin"

# Each field is "[repeated] TYPE NAME" under its number.
_SCHEMA = {
    "Config": {
        1: "int32 max_new_tokens",
        2: "int32 num_beams",
        4: "int32 min_new_tokens",
        5: "int32 top_k",
        6: "float top_p",
        7: "float temperature",
        8: "float repetition_penalty",
        19: "bool is_streaming",
        20: "int32 timeout_ms",
        # Versions before 2025-08 skip these.
        43: "bool ignore_eos",
        46: "bool do_sample",
        47: "bool reuse_cache",
        52: "bool enable_device_cache",
    },
    "Request": {1: "int64 id", 2: "repeated int32 token_ids", 4: "Config config"},
    "Aux": {
        1: "int32 cost_time_us",
        3: "int32 input_len",
        4: "int32 reuse_len",
        6: "int32 output_len",
        12: "int32 first_token_cost_time_us",
        14: "int32 wait_time_us",
    },
    # Older versions repeat Output for each sequence, and newer ones the fields inside it. With
    # all of them repeated, one schema reads both.
    "Output": {1: "repeated bool finished", 2: "repeated Aux aux"},
    "Reply": {1: "int64 id", 2: "repeated Output outputs"},
    "ErrorDetail": {1: "int64 code", 2: "bytes message"},
}


def _message_classes() -> dict[str, Any]:
    field_type = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="rtp_llm.proto", syntax="proto3")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, declaration in fields.items():
            *repeated, kind, field_name = declaration.split()
            field = message.field.add(name=field_name, number=number)
            field.label = field_type.LABEL_REPEATED if repeated else field_type.LABEL_OPTIONAL
            if kind in _SCHEMA:
                field.type = field_type.TYPE_MESSAGE
                field.type_name = f".{kind}"
            else:
                field.type = field_type.Type.Value(f"TYPE_{kind.upper()}")
    return dict(message_factory.GetMessages([file], descriptor_pool.DescriptorPool()))


MESSAGES = _message_classes()


def encode_request(request_id: int, token_ids: list[int], ask: Ask, timeout: float) -> bytes:
    sampling = ask.sampling
    # The server takes a field that is left out as 0, not as its default.
    config = MESSAGES["Config"](
        max_new_tokens=ask.output_tokens,
        num_beams=1,
        min_new_tokens=ask.output_tokens if sampling.ignore_eos else 0,
        top_k=0 if sampling.temperature else 1,
        top_p=sampling.top_p or 1.0,
        temperature=sampling.temperature or 1.0,
        repetition_penalty=1.0,
        is_streaming=sampling.stream,
        timeout_ms=min(round(timeout * 1000), 2**31 - 1),
        ignore_eos=sampling.ignore_eos,
        do_sample=True,
        reuse_cache=True,
        enable_device_cache=True,
    )
    request = MESSAGES["Request"](id=request_id, token_ids=token_ids, config=config)
    return bytes(request.SerializeToString())


def read_reply(data: bytes, tokens_before: int) -> Chunk:
    try:
        outputs = MESSAGES["Reply"].FromString(data).outputs
    except DecodeError as error:
        raise ValueError("not a reply of GenerateStreamCall") from error
    finished = [each for output in outputs for each in output.finished]
    chunk = Chunk(is_last=bool(finished) and all(finished))
    if aux := next((each for output in outputs for each in output.aux), None):
        chunk.has_output = aux.output_len > tokens_before
        chunk.prompt_tokens = aux.input_len
        chunk.output_tokens = aux.output_len
        chunk.cached_tokens = aux.reuse_len
        microseconds = {
            "e2e": aux.cost_time_us,
            "ttft": aux.first_token_cost_time_us,
            "queue": aux.wait_time_us,
        }
        # They overflow after 36 minutes.
        chunk.timings = {name: each / 1e6 for name, each in microseconds.items() if each >= 0}
    return chunk


def kind_of_detail(trailer: bytes) -> str | None:
    try:
        detail = MESSAGES["ErrorDetail"].FromString(trailer)
    except DecodeError:
        return None
    return kind_of(detail.code, "", detail.message.decode(errors="replace"))
