// This is the page's half of side_channel.py.

/**
 * Send a copy of a command on the kernel's control channel, which a busy cell does not block. This is
 * outside Jupyter's protocol, so it is done only if the kernel has offered it and the page has the means.
 * Return whether the copy was sent.
 * @param {import("./link.js").WidgetModel} model
 * @param {{ page: string, serial: number }} data
 */
export function sendOnControlChannel(model, data) {
  const commId = model.get("_side_channel");
  try {
    const kernel = model.widget_manager?.kernel;
    if (!commId || !kernel?.sendControlMessage) return false;
    const header = {
      msg_id: `${data.page}-${data.serial}`,
      msg_type: "comm_info_request",
      session: kernel.clientId,
      username: kernel.username,
      date: new Date().toISOString(),
      version: "5.3",
    };
    const content = { comm_id: commId, data };
    kernel.sendControlMessage({
      channel: "control",
      header,
      parent_header: {},
      metadata: {},
      content,
      buffers: [],
    });
    return true;
  } catch {
    return false; // the other copy arrives when the cell ends
  }
}
