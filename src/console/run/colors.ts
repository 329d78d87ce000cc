/** Stage colors for the graph, charts and timeline. Each is legible in both the light and the dark theme. */
const COLORS = ['#3987e5', '#1aa67c', '#a56de2', '#d9822b', '#d9598f', '#22a3bf', '#8f9a27', '#8a7f76'];

export const getStageColor = (stage: number): string => COLORS[stage % COLORS.length];
