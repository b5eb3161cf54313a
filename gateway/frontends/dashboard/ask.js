function offerModels(models) {
  const names = models.filter((model) => model.generates).flatMap((model) => [model.name, ...model.adapters ?? []]);
  for (const section of document.querySelectorAll(".generation")) section.hidden = !names.length;
  const menu = $("model"), chosen = menu.value;
  if (JSON.stringify(names) === JSON.stringify([...menu.options].map((option) => option.value))) return;
  menu.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  menu.hidden = names.length < 2;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done;) {
    const lines = (rest + piece.value).split("\n\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice(6)));
  }
}

function marked(text, source) {
  const span = make("span", {}, text);
  span.dataset.source = source;
  if (source) span.style.background = `${sourceOf(source)[0]}55`;
  return span;
}

// Keeps the answer's end in view, unless the reader has scrolled away from it.
function addToken(token) {
  const box = $("answer"), follows = box.scrollHeight - box.scrollTop - box.clientHeight < 8, height = box.clientHeight;
  const wasInView = box.getBoundingClientRect().bottom <= innerHeight + 1;
  box.append(token);
  if (follows) box.scrollTop = box.scrollHeight;
  if (box.clientHeight > height && wasInView && box.getBoundingClientRect().bottom > innerHeight) box.scrollIntoView(false);
}

function explain(source) {
  const meaning = source ? `drafted by ${sourceOf(source)[1]}, and confirmed` : "sampled by the model itself, one token a step";
  $("legend").append(make("li", {}, marked(source || "plain text", source), ` ${meaning}`));
}

async function ask(prompt, signal) {
  const post = (path, fields) => fetch(path, {
    method: "POST", signal, headers: { ...headers(), "content-type": "application/json" },
    body: JSON.stringify({
      ...fields, model: $("model").value || undefined,
      stream: true, stream_options: { include_usage: true }, return_sources: true,
    }),
  });
  let response = await post("v1/chat/completions", { messages: [{ role: "user", content: prompt }] });
  if (response.status === 400 && (await response.clone().text()).includes("no chat template")) {
    response = await post("v1/completions", { prompt });
  }
  if (response.status === 401) throw new Error(`Refused: ${keyProblem()}`);
  if (!response.ok) throw new Error((await response.json().catch(() => null))?.error?.message ?? `HTTP ${response.status}`);
  const explained = new Set();
  for await (const { error, choices, usage } of events(response)) {
    if (error) throw new Error(error.message);
    for (const { delta, text, source = "" } of choices) {
      addToken(marked(text ?? (delta.reasoning ?? "") + (delta.content ?? ""), source));
      if (!explained.has(source)) explain(source);
      explained.add(source);
    }
    if (usage) {
      const tokens = usage.completion_tokens;
      $("outcome").textContent = `${tokens} tokens, ${fixed(tokens / usage.speculation.steps, 2)} a step`;
    }
  }
}

let running = null;
// Stop acts on the click, since an empty prompt box lets no form be submitted.
$("send").addEventListener("click", (event) => {
  const isSecondClick = event.detail > 1;
  if (running || isSecondClick) event.preventDefault();
  if (!isSecondClick) running?.abort();
});
$("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  running = new AbortController();
  for (const id of ["answer", "legend", "outcome"]) $(id).replaceChildren();
  $("send").textContent = "Stop";
  try {
    await ask($("prompt").value, running.signal);
  } catch (error) {
    $("outcome").textContent = running.signal.aborted ? "Stopped" : error.message;
  }
  running = null;
  $("send").textContent = "Send";
});
