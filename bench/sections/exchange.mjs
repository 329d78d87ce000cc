/** Wraps the benchmarks in bench/exchange/ as a report section. */
import { runExchangeBenchmarks } from '../exchange/main.mjs';

export async function runExchangeSection({ scale }) {
  console.error('Timing the exchange');
  const [mainTable, ...extraTables] = await runExchangeBenchmarks({ scale });
  return { ...mainTable, more: extraTables };
}
