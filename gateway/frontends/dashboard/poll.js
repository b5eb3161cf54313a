const POLL_MS = 2000, TIMEOUT_MS = 4000; // a scrape waits 2 s for a service that hangs

async function read(path) {
  const response = await fetch(path, { headers: headers(), signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.status === 401) $("login").hidden = false;
  if (!response.ok) throw new Error(response.status === 401 ? keyProblem() : `HTTP ${response.status}`);
  return response.text();
}

async function poll() {
  for (const intervals = new Intervals(); ;) {
    const due = new Promise((resolve) => { $("key").oninput = resolve; }); // a new key is tried at once
    try {
      const now = parse(await read("metrics"));
      intervals.add(now, performance.now() / 1000);
      const models = JSON.parse(await read("dashboard/models"));
      offerModels(models);
      showMetrics(now, intervals, models);
    } catch (error) {
      const isSilent = error instanceof TypeError || error instanceof DOMException;
      showNoMetrics(isSilent ? "the server does not answer" : error.message);
    }
    await Promise.race([due, new Promise((resolve) => { setTimeout(resolve, POLL_MS); })]);
  }
}

poll();
