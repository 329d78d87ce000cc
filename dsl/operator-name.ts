/** Derives an operator's name from the user's source code, because RxJS operator functions are anonymous. */
import { formatLocation, parseUserLocations, readSourceLines } from '../src/base/errors/source-location.ts';

const MAX_LINES = 500;
const TOKEN = /\/\/.*|\/\*[\s\S]*?\*\/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|`(?:\\[\s\S]|[^`\\])*`|[\w$.]+|[\s\S]/g;

/** Returns the leading identifier and line offset of argument `index` of the call at the start of `text`. */
function findArgument(text: string, index: number): { identifier: string; lineOffset: number } | undefined {
  let depth = 0;
  let argumentIndex = 0;
  for (const { 0: token, index: offset } of text.matchAll(TOKEN)) {
    if ('([{'.includes(token)) depth++;
    else if (')]}'.includes(token) && --depth <= 0) return undefined;
    else if (depth === 1 && token === ',') argumentIndex++;
    else if (depth === 1 && token.startsWith('...')) return undefined;
    else if (depth === 1 && argumentIndex === index && /^[\w$]/.test(token)) {
      return { identifier: token, lineOffset: text.slice(0, offset).split('\n').length - 1 };
    }
  }
  return undefined;
}

/** `callSite` is an Error created inside `pipe`. The source file is not read until the resolver is called. */
export function createOperatorNameResolver(
  callSite: Error,
  index: number,
): () => { identifier?: string; description: string } {
  return () => {
    const [location] = parseUserLocations(callSite.stack);
    if (!location) return { description: `operator ${index + 1} of a pipe` };
    const text = readSourceLines(location)
      .slice(0, MAX_LINES)
      .join('\n')
      .slice(location.column - 1);
    const argument = /^\.?pipe\b/.test(text) ? findArgument(text, index) : undefined;
    if (!argument) return { description: `operator ${index + 1} of the pipe at ${formatLocation(location)}` };
    const formattedLocation = formatLocation({ ...location, line: location.line + argument.lineOffset }).replace(
      /:\d+$/,
      '',
    );
    return {
      identifier: argument.identifier.split('.').at(-1),
      description: `${argument.identifier} at ${formattedLocation}`,
    };
  };
}
