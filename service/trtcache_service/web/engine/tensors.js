// Shows an engine's inputs and outputs, with their shape range in each profile.

import { h } from "../ui/dom.js";
import { shape } from "../ui/format.js";
import { typeName } from "../ui/precisions.js";
import { longTable } from "../ui/table.js";

// Returns the table of inputs and outputs. `tensors` comes from the engine info; if it is empty, the table lists the
// dynamic inputs that the profiles name.
export function tensorTable(tensors, profiles) {
  const named = tensors.length ? tensors : Object.keys(profiles[0] ?? {}).map((Name) => ({ Name, IOMode: "Input" }));
  const rows = named.flatMap((tensor) => {
    const ranges = profiles.flatMap((profile, index) =>
      Object.hasOwn(profile, tensor.Name) ? { index, ...profile[tensor.Name] } : [],
    );
    return ranges.length ? ranges.map((range) => ({ tensor, range })) : { tensor };
  });
  // For a shape tensor, the range is of its values and not of its shape.
  const bound =
    (name) =>
    ({ tensor, range }) =>
      range && h("code", tensor.IsShapeInferenceIO ? `values ${range[name].join(", ")}` : shape(range[name]));
  const columns = [
    {
      title: h("span.unseen", "Role"),
      cell: ({ tensor }) => h("span.muted", tensor.IOMode === "Input" ? "in" : "out"),
    },
    { title: "Name", cell: ({ tensor }) => tensor.Name, kind: "name" },
    tensors.length > 0 && { title: "Type", cell: ({ tensor }) => type(tensor) },
    tensors.length > 0 && { title: "Shape", cell: ({ tensor }) => h("code", shape(tensor.Dimensions)) },
    profiles.length > 1 && { title: "Profile", cell: ({ range }) => range?.index, kind: "number" },
    profiles.length > 0 && ["Min", "Opt", "Max"].map((title) => ({ title, cell: bound(title.toLowerCase()) })),
  ];
  return longTable("Inputs and outputs", columns.filter(Boolean).flat(), rows, { text: ({ tensor }) => tensor.Name });
}

function type({ DataType, ProfileInfo }) {
  const format = ProfileInfo?.[0]?.Format;
  const layout = format?.match(/\(k(\w+)\)/)?.[1];
  return h("span", { title: format }, typeName(DataType), layout && layout !== "LINEAR" && ` ${layout}`);
}
