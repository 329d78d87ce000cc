/** DuckDB as a test oracle. */
import { DuckDBInstance } from '@duckdb/node-api';

const database = await DuckDBInstance.create(':memory:', { autoinstall_known_extensions: 'false', threads: '1' });
const connection = await database.connect();

export const quoteSqlString = (text: string): string => `'${text.replaceAll("'", "''")}'`;

export async function queryDuckDb(sql: string): Promise<Record<string, unknown>[]> {
  return (await connection.runAndReadAll(sql)).getRowObjectsJS();
}
