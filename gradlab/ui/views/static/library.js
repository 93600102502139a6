// Fetches plotly from the kernel, once a page.

async function initialize({ model: script }) {
  if (plotly.loading) return;
  const model = await channelOf(script);
  model.on("msg:custom", async (_, [source]) => {
    if (plotly.loading) return;
    plotly.loading = true;
    const url = URL.createObjectURL(new Blob([source], { type: "text/javascript" }));
    await import(url);
    URL.revokeObjectURL(url);
    plotly.resolve(globalThis.Plotly);
  });
  model.send({});
}

export default { initialize };
