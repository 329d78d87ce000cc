import { EventSourceParserStream } from 'eventsource-parser/stream';

/** Yields the server-sent events of `response`, each with its data parsed as JSON. */
export async function* readEvents({ body }: Response) {
  if (!body) throw new Error('The response has no body, expected an event stream.');
  const events = body.pipeThrough(new TextDecoderStream()).pipeThrough(new EventSourceParserStream());
  for await (const { event, data } of events) yield { name: event, data: JSON.parse(data) };
}
