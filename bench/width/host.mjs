/** Prints a kind's results through the library API. Usage: `host.mjs run|flow PARAMS`, where PARAMS is JSON. */
import { run } from 'millrace';
import { createPrinter } from './shared.mjs';

const [mode, json] = process.argv.slice(2);
const params = JSON.parse(json);
const results =
  mode === 'run'
    ? run(new URL('job.mjs', import.meta.url), { params }).results
    : (await import('./flows.mjs')).FLOWS[params.kind](params);
const { printRecord, flushOutput } = createPrinter();
for await (const record of results) printRecord(record);
flushOutput();
