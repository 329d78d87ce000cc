// Controls real `millrace server` and `millrace worker` processes, for the chaos rounds and the benchmark.
import { randomUUID } from 'node:crypto';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { request } from 'undici';

export const CLI = join(import.meta.dirname, '../dist/cli.cjs');

export const createTokens = () => ({
  MILLRACE_TOKEN: randomUUID(),
  MILLRACE_WORKER_TOKEN: randomUUID(),
  MILLRACE_INGEST_TOKEN: randomUUID(),
});

export const toSetFlags = (settings) => Object.entries(settings).map(([name, value]) => `--set=${name}=${value}`);

export const hasEnded = (run) => ['succeeded', 'failed', 'cancelled', 'skipped'].includes(run.state);

/** Polls `getValue` until it returns a truthy value, and returns that value. Retries if `getValue` throws. */
export async function waitUntil(description, getValue, { timeoutMs = 60_000, intervalMs = 100 } = {}) {
  let cause = '';
  for (const deadlineMs = Date.now() + timeoutMs; Date.now() < deadlineMs; await sleep(intervalMs)) {
    try {
      const value = await getValue();
      if (value) return value;
      cause = '';
    } catch (error) {
      cause = error.errors?.join('; ') ?? error.message;
    }
  }
  throw new Error(`Timed out after ${timeoutMs / 1000} s waiting for ${description}. ${cause}`);
}

/** Creates a client for the HTTP API at `url`. Its methods throw on a non-2xx response. */
export function createApiClient(url, token, dispatcher) {
  const getText = async (path, { headers, ...options } = {}) => {
    const { statusCode, body } = await request(url + path, {
      dispatcher,
      headers: { authorization: `Bearer ${token}`, ...headers },
      ...options,
    });
    const responseText = await body.text();
    if (statusCode >= 300) throw new Error(`${path} responded with status ${statusCode}: ${responseText}`);
    return responseText;
  };
  const getJson = async (path, options) => JSON.parse(await getText(path, options));
  const postJson = (path, body = {}) =>
    getJson(path, { method: 'POST', headers: { 'content-type': 'application/json' }, body: JSON.stringify(body) });
  const getResults = async (id) => parseLines(await getText(`/v1/runs/${id}/results`));
  return { getText, getJson, postJson, getResults };
}

export const parseLines = (text) =>
  text
    .split('\n')
    .filter(Boolean)
    .map((line) => JSON.parse(line));
