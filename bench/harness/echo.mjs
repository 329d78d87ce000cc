import { deepStrictEqual } from 'node:assert';

export const ECHO_JOB = 'bench/extra-jobs/echo.ts';
export const ECHO_REQUEST = { path: '/v1/jobs/echo/pipe', headers: { 'content-type': 'application/x-ndjson' } };

/** Sends one record to /pipe and verifies the response. */
export async function sendEchoRequest(api, n) {
  const { path, headers } = ECHO_REQUEST;
  const response = await api.getText(path, { method: 'POST', headers, body: `{"n":${n},"text":"hello"}\n` });
  deepStrictEqual(JSON.parse(response), { n: 2 * n, text: 'hello' });
}
