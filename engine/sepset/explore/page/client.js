// Requests to the server, which performs all inference.

/** Fetch a JSON resource, or post `query` to it if one is given. */
export async function fetchJson(resourceName, query) {
  const options = query ? { method: "POST", body: JSON.stringify(query) } : undefined;
  const response = await fetch(resourceName, options).catch(() => {
    throw new Error("The server does not respond. Is `sepset explore` still running?");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/** Sends one query at a time, and reports only the response to the latest. A failure is a response with `error`. */
export class QueryClient {
  isBusy = false;
  #resourceName;
  #onResponse;
  #latestQuery = null;

  constructor(resourceName, onResponse) {
    this.#resourceName = resourceName;
    this.#onResponse = onResponse;
  }

  /** Submit a query. A null query cancels the previous one, and has the response null. */
  async submitQuery(query) {
    this.#latestQuery = query;
    if (this.isBusy) return;
    this.isBusy = true;
    let sentQuery;
    let response;
    do {
      sentQuery = this.#latestQuery;
      response = null;
      if (sentQuery) {
        response = await fetchJson(this.#resourceName, sentQuery).catch((error) => ({ error: error.message }));
      }
    } while (sentQuery !== this.#latestQuery);
    this.isBusy = false;
    this.#onResponse(response);
  }
}
