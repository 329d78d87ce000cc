// Ingests page views over HTTP. Immediately reports each slow view and each visitor's first view.
//
//   millrace run examples/page-views.ts --port 7420
//   curl -H "Authorization: Bearer $(cat .millrace/tokens/ingest)" -d '{"visitor":"v1","path":"/cart","ms":1800}' http://127.0.0.1:7420/v1/streams/views
//
// After any stop or crash, --resume restores the set of known visitors. No acknowledged view is lost.
import { distinct, filter, fromHttp, job, map, merge } from 'millrace';

interface View {
  visitor: string;
  path: string;
  ms: number;
}

// A client with the token can post any JSON, and a record that makes the job throw would fail every resume.
function isView(record: unknown): record is View {
  const { visitor, path, ms } = Object(record);
  return typeof visitor === 'string' && typeof path === 'string' && typeof ms === 'number';
}

export default job({
  name: 'page-views',
  params: { slowMs: 1000 },
  flow: ({ slowMs }) => {
    const views = fromHttp('views').pipe(filter(isView));
    return merge(
      views.pipe(
        filter((view) => view.ms >= slowMs),
        map(({ path, ms }) => ({ slow: path, ms })),
      ),
      views.pipe(
        distinct((view) => view.visitor),
        map(({ visitor }) => ({ newVisitor: visitor })),
      ),
    );
  },
});
