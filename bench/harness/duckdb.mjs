/** Runs the DuckDB npm package in this process, on all cores. */
import { availableParallelism } from 'node:os';

export const quoteSqlString = (text) => `'${text.replaceAll("'", "''")}'`;

export async function runWithDuckdb(callback) {
  const { DuckDBInstance, version } = await import('@duckdb/node-api');
  const options = { threads: `${availableParallelism()}`, autoinstall_known_extensions: 'false' };
  const database = await DuckDBInstance.create(':memory:', options);
  const connection = await database.connect();
  const runQuery = async (sql) => (await connection.runAndReadAll(sql)).getRowObjectsJS();
  try {
    return await callback({ runQuery, version: version() });
  } finally {
    connection.closeSync();
    database.closeSync();
  }
}
