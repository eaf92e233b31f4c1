import math
from pallas_kernels import team
from pallas_kernels.dense.tiling import ForwardTiling, GradientTiling, Tiling
P = {'row': 1.15, 'mis': 1.8, 'srow': 5.45, 'mem': 2010.0, 'lat': 594.0, 'step': 318.0, 's0': 94.2, 's1': 4.99, 's2': 13.2, 'hot': 15.2, 'start': 2060.0, 'end': 16.7, 'pw': 3.44, 'clk': 0.983, 'rowlat': 2.34, 'narrow': 23.3, 'grow': 1.49, 'gstep': 33.3, 'glat': 301.0, 'gstore': 0.0218, 'gstart': 5460.0, 'tf': 0.81, 'tfmix': 0.0704, 'add0': 537.0, 'add1': 0.000571, 'addrow': 1.43, 'one': 0.989, 'gpw': 10.1, 'spill': 0.000509, 'gclk': 0.959, 'smem': 0.0811, 'gsmem': 0.158, 'tfrow': 1.45, 'tfone': 1.0, 'img': 1.29, 'gfloor': 99.0}
def ov(pw,*t): return sum(x**pw for x in t)**(1/pw)
def feats(t):
    p=t.problem; sz=p.dtype.itemsize
    f=dict(img=t.box[-1]*(len(t.box)>1),cols=t.columns,wg=t.warpgroups,box=math.prod(t.box),pos=math.prod(t.tile),mis=p.data_strides[0 if len(p.axes)==1 else -2]*sz%128>0,sz=sz)
    data=math.prod(p.data_shape)*len(t.schedule.data_phases)/math.prod(a.stride for a in p.axes)
    if isinstance(t,ForwardTiling):
        s=t.schedule
        f.update(steps=t.steps,taps=[len(l.taps) for l in s.loads],chunks=t.chunks,ph=len(s.loads_by_phase),ins=4*t.depth//p.row,rs=p.result_type.itemsize,
          lines=math.prod(t.tile)//math.prod(t.line),ds=t.scratch['data_ring'].shape[0],ws=t.scratch['weights_ring'].shape[0],keep=t.keeps_weights,wrows=t.weight_bytes//128,
          waves=team.ceil_div(t.tiles,t.policy.league_size),bytes=data*sz+math.prod(p.result_shape)*p.result_type.itemsize,wl=p.layer_outputs*p.taps*p.weights_row*sz/128,real=min(p.layer_outputs,t.weight_bytes//128))
    else:
        f.update(rows=t.loaded_bytes/128,xrows=len(t.jobs.boxes[0])*math.prod(t.box),st=t.policy.scratch['ring'].shape[0],turns=team.ceil_div(t.tiles,t.splits),waves=team.ceil_div(t.policy.league_size,t.device.cores),
          splits=t.splits,size=t.gradient_size,ps=t.parts_type.itemsize,bytes=(data+math.prod(p.result_shape))*sz,mix=len({r%1024 for r in t.data_runs})>1)
    return f
def ins(c,P): return max(c/2,P['narrow']+c/4)
def F(f,P):
    step=ov(P['pw'],P['clk']*2*f['ins']*ins(f['cols'],P),P['step']); m=1+P['mis']*f['mis']
    loads=len(f['taps'])*f['chunks']; wl=0 if f['keep'] else f['steps']
    lat=P['lat']+f['box']*P['rowlat']
    stall=f['chunks']*sum(max(lat-((f['ds']-1)*n-1)*step,0) for n in f['taps'])/f['ds']
    stall=max(stall,wl*max(P['lat']+f['wrows']*P['rowlat']-(f['ws']-2)*step,0)/f['ws'])
    stores=f['ph']*f['rs']/2*(P['s0']+P['s1']*f['cols']+P['s2']*f['lines'])
    cache=(loads*f['box']*m+wl*f['wrows'])*P['row']+f['ph']*f['pos']*f['rs']*P['srow']
    hot=wl*f['real']*P['hot']*132/f['wl']
    tile=ov(P['pw'],f['steps']*step+stores+stall+P['smem']*(loads*f['box']+wl*f['wrows'])+P['img']*loads*f['img'],cache,hot)
    return ov(P['pw'],f['waves']*tile,f['bytes']/P['mem'])+P['start']+f['box']*P['rowlat']+P['end']*f['cols']
def G(f,P):
    pr=P['gclk']*f['pos']/16*ins(f['cols'],P) if f['sz']==2 else P['tf']*f['pos']/8*(16+f['cols'])*(1+P['tfmix']*f['mix'])
    pr=P['gstep']+pr*max(f['wg'],P['one' if f['sz']==2 else 'tfone'])+f['rows']*P['gsmem' if f['sz']==2 else 'tfrow']
    cache=(f['rows']+f['xrows']*P['mis']*f['mis'])*P['grow']
    tile=ov(P['gpw'],pr,cache,P['gfloor'],(P['glat']+cache+2*pr)/f['st'])
    parts=f['splits']*f['size']*4*(f['splits']>1)
    main=ov(P['gpw'],f['waves']*f['turns']*tile,f['bytes']/P['mem'])+f['waves']*(P['gstart']+cache+f['wg']*64*f['cols']*f['ps']*P['gstore'])
    return main+(P['add0']+parts*P['add1']+f['splits']*P['addrow']+max(parts-8e6,0)*P['spill'] if parts else 0)
def forward(t): return F(feats(t),P)
def gradient(t): return G(feats(t),P)
