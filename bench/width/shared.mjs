/** User code shared by the Millrace and plain RxJS implementations. */
import * as rx from 'rxjs';
import { SENSORS } from './sensors.mjs';

export const sumSensors = (reading) => SENSORS.reduce((sum, name) => sum + reading[name], 0);

/** For each 1,000 reversals of the price direction, sums the absolute price changes at those reversals. */
export const createSwingOperators = () => [
  rx.map((order) => order.cents),
  rx.pairwise(),
  rx.map(([previous, current]) => current - previous),
  rx.distinctUntilChanged((a, b) => a > 0 === b > 0),
  rx.bufferCount(1000),
  rx.map((moves, block) => ({ block, swing: moves.reduce((sum, move) => sum + Math.abs(move), 0) })),
];

const taxRates = new Map([
  ['DE', 19],
  ['FR', 20],
  ['JP', 10],
]);

/** Stub for a client with a cache hit rate near 100%. */
export const fetchTaxRate = async (country) => taxRates.get(country) ?? 0;

/** Prints records as NDJSON, in writes of about 64KB. */
export function createPrinter() {
  let text = '';
  const flushOutput = () => {
    process.stdout.write(text);
    text = '';
  };
  return {
    printRecord(record) {
      text += `${JSON.stringify(record)}\n`;
      if (text.length > 65_536) flushOutput();
    },
    flushOutput,
  };
}
