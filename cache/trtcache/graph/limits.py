"""Size limits for ONNX graphs, which bound the time and memory that reading an upload can take.

Every limit is far above what real models need.
"""

from dataclasses import dataclass

from trtcache.errors import TooLargeError

_SMALLER = "Export loops as Loop nodes and not unrolled, or split the model."


@dataclass(eq=False)
class Limit:
    """An upper bound on a count, with the noun and the remedy for the error that is raised above it."""

    maximum: int
    what: str
    remedy: str

    def check(self, count: int, subject: str = "The model") -> None:
        if count > self.maximum:
            raise self.refusal(count, subject)

    def refusal(self, count: int, subject: str = "The model") -> TooLargeError:
        # Counting stops at the limit, so the message says "at least".
        return TooLargeError(
            f"{subject} has at least {count:,} {self.what}; the limit is {self.maximum:,}. {self.remedy}"
        )


NODES = Limit(250_000, "nodes", _SMALLER)
LINKS = Limit(2_000_000, "inputs and outputs of nodes, counted once for each graph around them", _SMALLER)
ATTRIBUTES = Limit(1_000_000, "attributes", _SMALLER)
TENSORS = Limit(250_000, "weights and constants", "Remove the unused ones, or split the model.")
GRAPHS = Limit(100_000, "graphs and subgraphs", _SMALLER)
FUNCTIONS = Limit(10_000, "local functions", "Inline them with onnx.inliner.")
DECLARATIONS = Limit(500_000, "declared inputs, outputs and inner tensors", "Remove its value_info, or split it.")
AXES = Limit(2_000_000, "axes in declared shapes", "Remove its value_info, or split it.")
METADATA = Limit(2_000_000, "metadata entries and other named values", "Remove its metadata_props.")
OPSETS = Limit(200_000, "opset imports", "Export it again.")
OTHER_MESSAGES = Limit(250_000, "annotations and other records", "Export it again, for inference only.")
FIELDS = Limit(10_000_000, "protobuf fields", "Store its weights as raw_data, and remove its metadata_props.")
NAME_BYTES = Limit(1 << 16, "bytes in one name", "Give its nodes and tensors shorter names.")
GRAPH_BYTES = Limit(
    256 << 20, "bytes besides its weights", "Remove its doc strings and metadata, and store large values as tensors."
)

INTERFACE = Limit(10_000, "inputs and outputs", "Join them into fewer tensors.")
RANK = Limit(64, "axes", "TensorRT takes 8; reshape it outside the model.")  # NumPy's limit
TENSOR_BYTES = Limit(1 << 40, "bytes", "No GPU holds that; give the sizes that the engine will really see.")
CALL_DEPTH = Limit(100, "levels of functions that call each other", "Inline them with onnx.inliner.")
# Protobuf allows 100 nested messages, and each level of subgraphs uses three.
SUBGRAPH_DEPTH = Limit(32, "levels of subgraphs", "Export it with fewer If, Loop and Scan nodes inside each other.")
# The decoded weights must fit in one protobuf message (2 GiB) together with the rest of the graph.
DECODED_BYTES = Limit(
    1792 << 20, "bytes of weights that are sparse or lists of integers", "Store them dense, as external data."
)
