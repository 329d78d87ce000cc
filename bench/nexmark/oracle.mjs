/** Generates Nexmark's bids, and checks a query's output against SQL in DuckDB. */

import { DuckDBInstance } from '@duckdb/node-api';
import { quoteSqlString } from '../harness/duckdb.mjs';

const buildRandomIntSql = (limit, salt) => `CAST(hash(i, '${salt}') % ${limit} AS BIGINT)`;

/**
 * As in Nexmark, 46 bids occur per three new auctions and one new person. 50% of bids are for a hot auction, 75% are
 * from a hot bidder, and the rest use recent auctions and bidders. Timestamps are up to three seconds out of order.
 */
const buildBidsSql = (count, perSecond) => `SELECT
  1000 + CASE WHEN ${buildRandomIntSql(2, 'hot auction')} = 0 THEN i * 3 // 4600 * 100 ELSE i * 3 // 46 + ${buildRandomIntSql(100, 'auction')} END AS auction,
  1000 + CASE WHEN ${buildRandomIntSql(4, 'hot bidder')} > 0 THEN i // 4600 * 100 ELSE i // 46 + ${buildRandomIntSql(1000, 'bidder')} END AS bidder,
  CAST(pow(10, ${buildRandomIntSql(60_000, 'price')} / 10000) * 100 AS BIGINT) AS price,
  1767225600000 + i * 1000 // ${perSecond} - ${buildRandomIntSql(3000, 'delay')} AS dateTime
  FROM range(${count}) AS numbers(i) ORDER BY i`;

export const SQL = {
  q1: 'SELECT auction, bidder, price * 0.908::DOUBLE AS price, dateTime FROM bids',
  q2: 'SELECT auction, price FROM bids WHERE auction % 123 = 0',
  q5: `SELECT auction, dateTime - dateTime % 2000 - back * 2000 AS start, count(*) AS num
       FROM bids, range(5) AS steps(back) GROUP BY 1, 2
       QUALIFY num = max(num) OVER (PARTITION BY start)`,
  q7: 'SELECT * FROM bids QUALIFY price = max(price) OVER (PARTITION BY dateTime // 10000)',
  q11: `WITH marked AS (SELECT *, coalesce(dateTime - lag(dateTime) OVER byBidder >= 10000, true) AS isFirst FROM bids
                        WINDOW byBidder AS (PARTITION BY bidder ORDER BY dateTime)),
             numbered AS (SELECT *, sum(isFirst::INT) OVER (PARTITION BY bidder ORDER BY dateTime) AS session FROM marked)
        SELECT bidder, count(*) AS bids, min(dateTime) AS start, max(dateTime) + 10000 AS "end"
        FROM numbered GROUP BY bidder, session`,
};

/** Writes the bids to `path`. The returned checker verifies the output of a query and returns its row count. */
export async function openOracle(path, count, perSecond) {
  const database = await DuckDBInstance.create(':memory:', { autoinstall_known_extensions: 'false' });
  const connection = await database.connect();
  await connection.run(
    `CREATE TABLE bids AS ${buildBidsSql(count, perSecond)}; COPY bids TO ${quoteSqlString(path)} (FORMAT json)`,
  );
  return {
    async checkOutput(query, directory) {
      const reader = await connection.runAndReadAll(`
        WITH expected AS (${SQL[query]}), actual AS (FROM read_ndjson(${quoteSqlString(`${directory}/part-*`)}))
        SELECT (SELECT count(*) FROM expected), (SELECT count(*) FROM (FROM expected EXCEPT ALL FROM actual)),
               (SELECT count(*) FROM (FROM actual EXCEPT ALL FROM expected))`);
      const [resultCount, missingCount, extraCount] = reader.getRows()[0].map(Number);
      if (missingCount + extraCount > 0)
        throw new Error(
          `${query} is missing ${missingCount} of ${resultCount} rows, and has ${extraCount} extra rows.`,
        );
      return resultCount;
    },
    close() {
      connection.closeSync();
      database.closeSync();
    },
  };
}
